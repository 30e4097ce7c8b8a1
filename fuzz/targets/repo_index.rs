#![no_main]
pgbase_fuzz::target!(repo_index);
