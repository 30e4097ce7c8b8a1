//! The SQL session that holds the server in backup mode. Dropping it aborts the backup.

use pgbase_client::{Checkpoint, Config, Connection, Mode};
use pgbase_core::{Context, Error, Result};
use pgbase_format::{BackupLabel, Lsn};

/// What tells one running server from another.
pub(crate) struct Identity {
    pub system_identifier: u64,
    /// In seconds since 1970.
    pub started: i64,
    pub port: u32,
    pub is_standby: bool,
    /// Its `postmaster.pid`, if the role may read that.
    pub lock_file: Option<Vec<u8>>,
}

pub(crate) struct Server {
    pub connection: Connection,
}

impl Server {
    pub fn connect(config: &Config, context: &Context) -> Result<Self> {
        let mut connection = Connection::open(config, Mode::Sql, context)?;
        connection.require_supported_version()?;
        connection.lift_timeouts()?;
        // So that nobody who owns the database can put a function of theirs in the way.
        connection.query("SET search_path = pg_catalog, pg_temp")?;
        Ok(Self { connection })
    }

    pub fn identity(&mut self) -> Result<Identity> {
        let row = self.connection.query_one(
            "SELECT system_identifier, floor(extract(epoch FROM pg_postmaster_start_time()))::int8,
                    current_setting('port'), pg_is_in_recovery()::text,
                    has_function_privilege('pg_read_binary_file(text)', 'EXECUTE')::text
             FROM pg_control_system()",
        )?;
        let mut lock_file = None;
        if row.get(4)? {
            let query = "SELECT encode(pg_read_binary_file('postmaster.pid'), 'hex')";
            lock_file = Some(unhex(self.connection.query_one(query)?.bytes(0))?);
        }
        Ok(Identity {
            // SQL has no unsigned numbers.
            system_identifier: row.get::<i64>(0)?.cast_unsigned(),
            started: row.get(1)?,
            port: row.get(2)?,
            is_standby: row.get(3)?,
            lock_file,
        })
    }

    /// Where a server before 15 keeps temporary statistics, if the role may know.
    pub fn statistics_directory(&mut self) -> Result<Option<Vec<u8>>> {
        if self.connection.major_version() >= 15 {
            return Ok(None);
        }
        let query = "SELECT setting FROM pg_settings WHERE name = 'stats_temp_directory'";
        Ok(self.connection.query(query)?.first().and_then(|row| row.bytes(0)).map(Vec::from))
    }

    /// Waits for the checkpoint, and returns where recovery will start.
    pub fn start_backup(&mut self, label: &[u8], checkpoint: Checkpoint) -> Result<Lsn> {
        // In hexadecimal, the label needs no quoting and meets no conversion.
        let label =
            format!("convert_from(decode('{}', 'hex'), getdatabaseencoding())", hex::encode(label));
        let fast = checkpoint == Checkpoint::Fast;
        let query = match self.connection.major_version() {
            15.. => format!("SELECT pg_backup_start({label}, {fast})"),
            _ => format!("SELECT pg_start_backup({label}, {fast}, false)"),
        };
        self.connection.query_one(query)?.get(0)
    }

    /// Returns where the backup becomes consistent, and its label.
    pub fn stop_backup(&mut self, wait_for_archive: bool) -> Result<(Lsn, BackupLabel)> {
        let call = match self.connection.major_version() {
            15.. => format!("pg_backup_stop({wait_for_archive})"),
            _ => format!("pg_stop_backup(false, {wait_for_archive})"),
        };
        let row = self.connection.query_one(format!(
            "SELECT lsn, label, lsn, label
             FROM {call}, encode(convert_to(labelfile, getdatabaseencoding()), 'hex') label"
        ))?;
        // Each comes twice, since no checksum covers them and recovery depends on both.
        if (row.bytes(0), row.bytes(1)) != (row.bytes(2), row.bytes(3)) {
            let problem = "the backup's end or label arrived damaged".into();
            return Err(pgbase_client::ClientError::Protocol(problem).into());
        }
        Ok((row.get(0)?, BackupLabel::parse(&unhex(row.bytes(1))?).map_err(Error::other)?))
    }
}

fn unhex(text: Option<&[u8]>) -> Result<Vec<u8>> {
    hex::decode(text.unwrap_or_default()).map_err(|cause| {
        pgbase_client::ClientError::Protocol(format!("a malformed value: {cause}")).into()
    })
}
