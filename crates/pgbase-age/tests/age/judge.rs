//! The `age` program reads what we write, and the reverse.

use std::fs;
use std::process::Command;

use pgbase_age::AgeKeys;
use pgbase_testkit::{RunCommand, Scratch, noise};

use crate::support::{CHUNK, decrypt, encrypt, keygen, keys_of};

const LENGTHS: [usize; 6] = [0, 1, CHUNK - 1, CHUNK, 2 * CHUNK + 1, (1 << 20) + 17];

#[test]
fn age_decrypts_ours_with_any_one_of_the_keys() {
    let scratch = Scratch::new();
    let Some(pairs) = keygen(&scratch, "a").zip(keygen(&scratch, "b")) else { return };
    let keys = AgeKeys::new().recipient(pairs.0.1.recipient()).recipient(pairs.1.1.recipient());
    for length in LENGTHS {
        let plain = noise(1, length);
        fs::write(scratch.join("file"), encrypt(&keys, &plain)).unwrap();
        for key in [&pairs.0.0, &pairs.1.0] {
            let mut age = Command::new("age");
            let output = age.args(["-d", "-i"]).arg(key).arg(scratch.join("file"));
            let output = output.output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
            assert!(output.stdout == plain, "{length} bytes");
        }
    }
}

#[test]
fn we_decrypt_ages_and_name_its_armor() {
    let scratch = Scratch::new();
    let Some((file, identity)) = keygen(&scratch, "key") else { return };
    let recipient = Command::new("age-keygen").arg("-y").arg(file).run();
    assert_eq!(identity.recipient().to_string(), recipient);
    let by_age = |plain: &[u8], flags: &[&str]| {
        fs::write(scratch.join("plain"), plain).unwrap();
        let mut age = Command::new("age");
        age.args(flags).args(["-r", &recipient]).arg(scratch.join("plain")).output().unwrap().stdout
    };
    for length in LENGTHS {
        let plain = noise(2, length);
        assert!(decrypt(&keys_of(&identity), &by_age(&plain, &[])).unwrap() == plain, "{length}");
    }
    let error = decrypt(&keys_of(&identity), &by_age(b"text", &["-a"])).unwrap_err();
    assert!(error.to_string().contains("armored"), "{error}");
}
