//! The pgbase command: fast, checked PostgreSQL physical backups.
