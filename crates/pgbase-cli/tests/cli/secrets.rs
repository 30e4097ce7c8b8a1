//! A secret that is typed in the wrong place is not repeated.

use pgbase::{Config, Error, ReplicationSlot, Verify};
use pgbase_testkit::Scratch;

use crate::fixtures;
use crate::program::pgbase;

/// Each holds a secret, every part of which holds `SESAME`.
const MISTAKES: [&str; 7] = [
    "AGE-SECRET-KEY-1SESAME",
    "postgresql://me:SESAME@db.invalid/app",
    "postgres://me:SESAME,SESAME=/SESAME@\"SESAME@db.invalid",
    "s3://id:SESAME SESAME@vault/one",
    "az://vault/one?sig=SESAME",
    "host=db.invalid password=SESAME",
    "password = 'SESAME SESAME' user=me",
];

#[track_caller]
fn assert_hidden(text: &str, case: &str) {
    assert!(!text.to_uppercase().contains("SESAME"), "{case}:\n{text}");
}

/// Expects a failure that keeps the secret, and returns all that was printed.
#[track_caller]
fn fails_discreetly(start: &str, arguments: &[&str]) -> String {
    let scratch = Scratch::new();
    let output = pgbase(start).args(arguments).current_dir(scratch.path()).output().unwrap();
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let case = format!("{start} {arguments:?}");
    assert!(output.status.code() == Some(1) && printed.contains("error"), "{case}:\n{printed}");
    assert_hidden(&printed, &case);
    printed
}

#[test]
fn no_flag_or_position_repeats_one() {
    let Some(source) = fixtures::simple() else { return };
    let server = format!("-w -h 127.0.0.1 -p {} -U postgres", source.port());
    let backup = format!("backup {server} -c fast --json -D out");
    let flags = ["", "-U", "-p", "-S", "-Z", "-F", "-T", "-r", "-i", "--source-dir", "--waldir"];
    let mut starts: Vec<_> = flags.iter().map(|flag| format!("{backup} {flag}")).collect();
    starts.extend(["", "verify", "extract", "combine -o out", "completions"].map(String::from));
    starts.extend(["-D", "-D . -E"].map(|flag| format!("receivewal {server} {flag}")));
    if cfg!(feature = "age") {
        starts.extend(["verify . --identity".into(), format!("{backup} -Ft --encrypt-to")]);
    }
    for start in &starts {
        for mistake in MISTAKES {
            // To this flag, text with one equals sign may be a mapping that merely goes unused.
            let start =
                if start.ends_with("-T") { start.replace("-D out", "") } else { start.clone() };
            fails_discreetly(&start, &[mistake]);
        }
    }
}

#[test]
fn the_password_flag_does_not_repeat_what_it_is_given() {
    for command in ["backup", "receivewal", "verify"] {
        for flags in ["--password=SESAME", "--pass=SESAME", "--password SESAME", "-W SESAME"] {
            fails_discreetly(&format!("{command} {flags}"), &[]);
        }
    }
    let printed = fails_discreetly("backup --password=zq", &[]);
    assert!(printed.contains("'***' for '--password'"), "{printed}");
}

#[test]
fn a_password_in_its_place_blanks_no_other_word() {
    let Some(source) = fixtures::simple() else { return };
    let conninfo = format!("{} user=nobody_here password=nobody_here", source.conninfo());
    assert!(fails_discreetly("backup -D out -d", &[&conninfo]).contains("\"nobody_here\""));
}

#[test]
fn the_libraries_errors_hide_them_too() {
    let Some(source) = fixtures::simple() else { return };
    let config = || source.conninfo().parse::<Config>().unwrap();
    for mistake in [MISTAKES[0], MISTAKES[1], MISTAKES[4], MISTAKES[5], MISTAKES[6]] {
        let mut errors: Vec<Error> = vec![
            Verify::new(std::path::PathBuf::from(mistake)).run().unwrap_err(),
            ReplicationSlot::new(config(), mistake).create().unwrap_err(),
        ];
        for keyword in ["user", "sslmode", "connect_timeout", "service"] {
            let config = config().set(keyword, mistake).map_err(Error::from);
            errors.push(config.and_then(|it| ReplicationSlot::new(it, "a").remove()).unwrap_err());
        }
        #[cfg(feature = "age")]
        errors.push(pgbase::age::Identity::read_file(mistake).unwrap_err());
        #[cfg(feature = "object-store")]
        errors.push(pgbase::BucketStore::from_env(mistake).unwrap_err());
        errors.iter().for_each(|error| assert_hidden(&error.to_string(), mistake));
    }
}
