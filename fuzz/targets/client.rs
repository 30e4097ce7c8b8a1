#![no_main]
pgbase_fuzz::target!(client);
