//! `repo verify`, `repo merge` and `repo cat`.

use std::fs;
use std::process::Stdio;

use pgbase_testkit::{Postgres, RunCommand};
use serde_json::Value;

use super::place::{Place, id, report};
use crate::program::{Launch, assert_names};

fn events(text: &[u8]) -> Vec<Value> {
    str::from_utf8(text).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn a_chain_is_printed_merged_and_verified() {
    let Some(postgres) = Postgres::at_least(17) else { return };
    let builder = postgres.cluster().initdb_arg("--wal-segsize=1");
    let (cluster, place) = (builder.setting("summarize_wal", "on").start(), Place::new(""));
    let repo = |arguments: &str| place.command(arguments);
    repo("merge").fails_naming(&["no backup"]);
    cluster.create_noise_table("noise", "pg_default", 2000);
    let reports = ["first", "second"].map(|note| {
        cluster.write_file("note", note);
        place.back_up(&cluster, "")
    });
    let [full, incremental] = reports.each_ref().map(id);

    assert_eq!(repo("cat note").run(), "second");
    let printed = repo(&format!("cat --backup {full} --json ./note")).output().unwrap();
    assert_eq!(
        (&*printed.stdout, &events(&printed.stderr).pop().unwrap()["backup"]["id"]),
        (&b"first"[..], &full.into())
    );
    assert!(repo("cat backup_manifest").run().contains("INCREMENTAL."));
    repo("cat absent").fails_naming(&["absent"]);
    repo("cat ../cluster.json").fails_naming(&["cluster.json"]);
    let table = format!("cat {}", cluster.sql("SELECT pg_relation_filepath('noise')"));
    let mut unread = repo(&table).launch_into(Stdio::piped());
    drop(unread.child.stdout.take());
    unread.succeeds();

    let merged = report(&mut repo("merge"));
    assert_eq!(
        (&merged["backup"]["kind"], &merged["merged"]),
        (&"full".into(), &[full, incremental].into())
    );
    assert_names(&repo("merge").succeeds(), &["nothing to merge"]);
    let merged = id(&merged);
    let sound = events(repo("verify --json").run().as_bytes());
    assert!(sound.iter().any(|event| event["event"] == "progress"));
    assert_eq!(sound.last().unwrap()["sound"], true);

    cluster.sql(
        "SELECT pg_create_physical_replication_slot('keep', true); DELETE FROM noise WHERE id = 1",
    );
    let segment = cluster.sql("SELECT pg_walfile_name(pg_switch_wal() - 1)");
    repo("wal-push").arg(cluster.data_dir().join("pg_wal").join(&segment)).succeeds();
    assert_eq!(report(&mut repo("verify"))["wal"]["files"], 1);
    let archived = place.path(&format!("repo/wal/{}/{segment}.zst", &segment[..16]));
    fs::write(archived, "spoiled").unwrap();
    repo("verify").fails_naming(&[&segment, "cannot be restored: none"]);

    fs::remove_dir_all(place.path("repo/backups").join(full)).unwrap();
    let words = [&*format!("cannot be restored: {incremental};"), &format!("still good: {merged}")];
    repo("verify").fails_naming(&words);
    let output = repo("verify --json").output().unwrap();
    let [.., report, error] = &events(&output.stdout)[..] else { panic!("{output:?}") };
    assert_eq!(
        (&report["backups"][0]["restorable"], &error["kind"]),
        (&false.into(), &"corrupt".into())
    );
    assert_names(&repo(&format!("verify --backup {merged}")).run(), &[merged, "good"]);
}
