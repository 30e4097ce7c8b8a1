//! `require_auth`: the ways in which a server may ask us to log in.

use super::invalid;
use crate::ClientError;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Method {
    None,
    Password,
    Md5,
    Gss,
    Sspi,
    Scram,
    OAuth,
}

impl Method {
    const ALL: [Self; 7] =
        [Self::None, Self::Password, Self::Md5, Self::Gss, Self::Sspi, Self::Scram, Self::OAuth];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Password => "password",
            Self::Md5 => "md5",
            Self::Gss => "gss",
            Self::Sspi => "sspi",
            Self::Scram => "scram-sha-256",
            Self::OAuth => "oauth",
        }
    }
}

pub(super) fn allowed_methods(list: &str) -> Result<Vec<Method>, ClientError> {
    if list.is_empty() {
        return Ok(Method::ALL.into());
    }
    let negated = list.starts_with('!');
    let mut listed = Vec::new();
    for entry in list.split(',') {
        if entry.starts_with('!') != negated {
            return Err(invalid("require_auth cannot mix methods with and without \"!\""));
        }
        let name = &entry[usize::from(negated)..];
        let method = Method::ALL.into_iter().find(|method| method.name() == name);
        let method = method
            .ok_or_else(|| invalid(format_args!("unknown method {name:?} in require_auth")))?;
        if listed.contains(&method) {
            return Err(invalid(format_args!("require_auth names {name:?} more than once")));
        }
        listed.push(method);
    }
    Ok(Method::ALL.into_iter().filter(|method| listed.contains(method) != negated).collect())
}
