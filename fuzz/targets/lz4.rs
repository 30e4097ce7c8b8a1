#![no_main]
pgbase_fuzz::target!(lz4);
