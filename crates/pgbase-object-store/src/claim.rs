//! Keeps two runs out of one prefix.
//!
//! Each run writes an object of a unique name and then lists the prefix, and goes on only if it
//! finds nothing else. Of two runs, the one that lists later sees the other's object. This needs
//! consistent listings but no conditional writes, which some servers silently ignore.

use std::time::Duration;

use pgbase_core::{Error, Result, names};

use crate::client::{Client, Entry};
use crate::{BucketError, random};

const STEM: &str = "pgbase_claim_";
const NOTE: &str = "A backup is being written to this prefix, or was when its run was killed.\n";
/// Enough to find a claim among the objects of a backup.
const SAMPLE: usize = 1000;
/// How often, and how far apart, the winner of a tie looks whether the others have withdrawn.
const TIE_ROUNDS: u32 = 20;
const TIE_PAUSE: Duration = Duration::from_millis(250);

pub(crate) fn new_name() -> String {
    names::unfinished(&format!("{STEM}{:016x}{:016x}", random(), random()))
}

pub(crate) fn is_claim(name: &str) -> bool {
    name.starts_with(STEM) && !name.contains('/')
}

pub(crate) fn is_manifest(name: &str) -> bool {
    name.strip_suffix(names::ENCRYPTED_SUFFIX).unwrap_or(name) == names::MANIFEST
}

/// Refuses a used prefix before anything is written to it.
pub(crate) async fn require_empty(client: Client) -> Result<()> {
    refusal(&client, &client.list_some(SAMPLE).await?).map_or(Ok(()), Err)
}

/// Refuses a prefix below that of a finished backup, which would no longer verify.
pub(crate) async fn require_outside_backups(client: Client) -> Result<()> {
    let encrypted = format!("{}{}", names::MANIFEST, names::ENCRYPTED_SUFFIX);
    let mut next = client.parent();
    while let Some(above) = next {
        for manifest in [names::MANIFEST, &encrypted] {
            // A refusal counts as absence, since a key may be good for its own prefix alone.
            if above.head(manifest).await.is_ok() {
                let (url, backup) = (client.url(), above.url());
                return Err(BucketError::InsideBackup { url, backup }.into());
            }
        }
        next = above.parent();
    }
    Ok(())
}

pub(crate) async fn write(client: Client, claim: String) -> Result<()> {
    client.put(&claim, NOTE.into()).await
}

/// Fails unless the written claim is all that the prefix holds.
pub(crate) async fn confirm(client: Client, claim: String) -> Result<()> {
    let mut rounds = 0;
    loop {
        let others = others(&client, &claim, client.list_some(SAMPLE).await?)?;
        let Some(refusal) = refusal(&client, &others) else { return Ok(()) };
        let wins_tie = others.iter().all(|other| is_claim(&other.name) && other.name > claim);
        if !wins_tie || rounds == TIE_ROUNDS {
            return Err(refusal);
        }
        rounds += 1;
        tokio::time::sleep(TIE_PAUSE).await;
    }
}

/// Fails if the claim is gone, or if the prefix has gained objects that we might overwrite.
pub(crate) async fn reconfirm(client: Client, claim: String) -> Result<()> {
    let mut others = others(&client, &claim, client.list().await?)?;
    // A run that claims the prefix now sees our claim, and withdraws.
    others.retain(|other| !is_claim(&other.name) && !other.name.contains('/'));
    refusal(&client, &others).map_or(Ok(()), Err)
}

fn others(client: &Client, claim: &str, mut entries: Vec<Entry>) -> Result<Vec<Entry>> {
    let own = entries.iter().position(|entry| entry.name == claim);
    entries.remove(own.ok_or_else(|| BucketError::ClaimLost { url: client.url() })?);
    Ok(entries)
}

fn refusal(client: &Client, entries: &[Entry]) -> Option<Error> {
    let find = |wanted: fn(&str) -> bool| entries.iter().find(|entry| wanted(&entry.name));
    // Never advise removing a finished backup, even if its claim is still there, nor what lies deeper.
    let finished = find(is_manifest).or(find(|name| name.contains('/')));
    let entry = finished.or(find(is_claim)).or(entries.first())?.name.clone();
    Some(match is_claim(&entry) {
        true => BucketError::Claimed { url: client.url(), claim: entry }.into(),
        false => BucketError::NotEmpty { url: client.url(), entry }.into(),
    })
}
