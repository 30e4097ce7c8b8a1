#![no_main]
pgbase_fuzz::target!(small_files);
