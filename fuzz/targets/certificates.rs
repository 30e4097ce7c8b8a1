#![no_main]
pgbase_fuzz::target!(certificates);
