#![no_main]
pgbase_fuzz::target!(repo_json);
