//! Combines and verifies stored PostgreSQL physical backups.
