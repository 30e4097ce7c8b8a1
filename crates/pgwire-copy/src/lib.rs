//! Frames and unframes PostgreSQL COPY streams on borrowed buffers.
