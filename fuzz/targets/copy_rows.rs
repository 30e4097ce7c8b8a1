#![no_main]
pgbase_fuzz::target!(copy_rows);
