//! The trait through which bytes are encrypted.

use std::io::Read;

use astreamer::{ByteSink, CancelToken, Result};

/// Encrypts and decrypts whole streams, for a [`StreamTarget`](crate::StreamTarget). The
/// `pgbase-age` crate has one.
pub trait Cipher: Send + Sync {
    /// A stage that encrypts into `next`. Unless it is finished, its output must not decrypt to its
    /// end. Fails if there is no key to encrypt to.
    fn encrypt(&self, next: Box<dyn ByteSink>, cancel: &CancelToken) -> Result<Box<dyn ByteSink>>;

    /// Decrypts `input`, which messages call `name`. May block to read its start, and should
    /// watch `cancel` in any wait of its own.
    ///
    /// A wrong key, and input that is cut or altered, must fail this call or a read. Give
    /// [`Error::Damaged`](crate::Error::Damaged) for such input, so that it is told from an outage.
    fn decrypt(
        &self,
        input: Box<dyn Read + Send>,
        name: &str,
        cancel: &CancelToken,
    ) -> Result<Box<dyn Read + Send>>;

    /// A cipher with a new key that is kept only in memory, and that decrypts what it encrypts. It
    /// protects temporary files on a host that holds only a public key. Does not block, and fails
    /// if no key can be made.
    fn ephemeral(&self) -> Result<Box<dyn Cipher>>;
}
