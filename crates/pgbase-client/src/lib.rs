//! Takes physical backups from a PostgreSQL server over the replication protocol.
