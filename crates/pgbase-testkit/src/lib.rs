//! Throwaway PostgreSQL clusters, loop mounts and a scripted server for tests.
