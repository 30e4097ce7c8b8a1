//! Writes files through a ring of aligned buffers, with io_uring and direct I/O.
