//! Copies files and ranges by the cheapest method that works: reflink, copy_file_range, or read and write.
