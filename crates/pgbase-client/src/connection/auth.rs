//! Logging in: trust, password, md5 and SCRAM.

use bytes::BytesMut;
use pgbase_core::{Error, Result};
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{ChannelBinding, SCRAM_SHA_256, ScramSha256};
use postgres_protocol::message::frontend;

use super::wire::{Reply, Wire};
use crate::ClientError;

const OK: u32 = 0;
const CLEARTEXT: u32 = 3;
const MD5: u32 = 5;
const GSS: u32 = 7;
const SSPI: u32 = 9;
const SASL: u32 = 10;
const SASL_CONTINUE: u32 = 11;
const SASL_FINAL: u32 = 12;

/// Answers the server's requests until it accepts the login.
pub(super) fn authenticate(wire: &mut Wire, user: &str, password: Option<&str>) -> Result<()> {
    let password =
        || password.map(str::as_bytes).ok_or(ClientError::PasswordRequired { user: user.into() });
    let (method, data) = request(wire)?;
    match method {
        OK => return Ok(()),
        CLEARTEXT => {
            let password = password()?;
            answer(wire, |message| frontend::password_message(password, message))?;
        }
        MD5 => {
            let salt = data.try_into().map_err(|_| ClientError::protocol("malformed md5 salt"))?;
            let hash = md5_hash(user.as_bytes(), password()?, salt);
            answer(wire, |message| frontend::password_message(hash.as_bytes(), message))?;
        }
        SASL if data.split(|&byte| byte == 0).any(|name| name == SCRAM_SHA_256.as_bytes()) => {
            scram(wire, password()?)?;
        }
        SASL => {
            return Err(failed(format_args!(
                "no SASL mechanism in \"{}\" is supported",
                data.escape_ascii()
            )));
        }
        GSS | SSPI => return Err(failed("GSSAPI and SSPI are not supported")),
        other => return Err(failed(format_args!("method {other} is not supported"))),
    }
    expect(wire, OK).map(drop)
}

fn scram(wire: &mut Wire, password: &[u8]) -> Result<()> {
    let mut scram = ScramSha256::new(password, ChannelBinding::unsupported());
    answer(wire, |message| {
        frontend::sasl_initial_response(SCRAM_SHA_256, scram.message(), message)
    })?;
    scram.update(&expect(wire, SASL_CONTINUE)?).map_err(failed)?;
    answer(wire, |message| frontend::sasl_response(scram.message(), message))?;
    // Without this proof, anyone could pose as the server.
    scram.finish(&expect(wire, SASL_FINAL)?).map_err(failed)
}

fn request(wire: &mut Wire) -> Result<(u32, Vec<u8>)> {
    let reply = wire.reply()?;
    match &reply {
        Reply::Other { tag: b'R', body } if let Some((code, data)) = body.split_first_chunk() => {
            Ok((u32::from_be_bytes(*code), data.into()))
        }
        _ => Err(reply.unexpected("an authentication request")),
    }
}

fn expect(wire: &mut Wire, step: u32) -> Result<Vec<u8>> {
    match request(wire)? {
        (code, data) if code == step => Ok(data),
        (code, _) => {
            Err(failed(format_args!("the server sent step {code} in place of step {step}")))
        }
    }
}

fn answer(
    wire: &mut Wire,
    encode: impl FnOnce(&mut BytesMut) -> std::io::Result<()>,
) -> Result<()> {
    let mut message = BytesMut::new();
    encode(&mut message).map_err(failed)?;
    wire.send(&message)
}

fn failed(reason: impl std::fmt::Display) -> Error {
    ClientError::Authentication(reason.to_string()).into()
}
