//! PostgreSQL's backup formats: manifest, label, control file and WAL.
