//! Assemble your own PostgreSQL physical backup tool.
