//! `pgbase repo check`.

use pgbase_testkit::Postgres;

use super::{Site, report};
use crate::program::{Launch, assert_names};

#[test]
fn each_cause_is_named() {
    let Some(postgres) = Postgres::newest() else { return };
    let site = Site::new(postgres.clone(), "");
    let server = site.start();
    site.command("check").fails_naming(&["no backup"]);
    assert_names(&site.at(&server, "check").succeeds(), &["no backup yet", "has arrived"]);
    site.at(&server, "check --max-age 26h").fails_naming(&["no backup"]);

    let id = site.back_up(&server, "");
    let passed = report(&mut site.at(&server, "check --max-age 26h"));
    assert_eq!(passed["newest_backup"]["id"], *id);
    assert!(!site.objects(passed["archived"].as_str().unwrap()).is_empty());
    site.command("check --max-age 1ms").fails_naming(&["too old", &id]);

    let set_command = |command: &str| {
        server.sql(&format!("ALTER SYSTEM SET archive_command = '{command}'"));
        server.sql("SELECT pg_reload_conf()");
        server.wait_for(&format!("SELECT current_setting('archive_command') = '{command}'"));
    };
    set_command("true");
    site.at(&server, "check --timeout 1")
        .fails_naming(&["did not arrive", "not into this repository"]);
    set_command("false");
    site.at(&server, "check").fails_naming(&["did not arrive", "archive_command fails"]);

    let other = postgres.cluster().start();
    site.at(&other, "check").fails_naming(&["system identifier"]);
    Site::new(postgres, "").at(&other, "check --timeout 0").fails_naming(&["archive_mode is off"]);

    std::fs::remove_file(&site.objects(".tar")[0]).unwrap();
    site.command("check").fails_naming(&[&id, "is missing"]);
}
