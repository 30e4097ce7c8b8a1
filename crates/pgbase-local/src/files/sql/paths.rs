//! Puts paths into statements as data, whatever bytes they hold.

use std::collections::BTreeSet;
use std::fmt::Display;

use crate::listing::parent;

/// An expression for `paths` as a `text[]`. One that is gone may come out as NULL.
///
/// A server takes no text that is invalid in its database's encoding, though it lists such names. So
/// the statement finds those in their directories, by their bytes.
pub(super) fn array(paths: &[&[u8]], is_utf8: bool) -> String {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-".contains(byte);
    if paths.iter().all(|path| path.iter().all(is_plain)) {
        let texts = paths.iter().map(|path| String::from_utf8_lossy(&dotted(path)).into_owned());
        return literal(texts, "text");
    }
    let is_text = |path: &[u8]| path.is_ascii() || (is_utf8 && str::from_utf8(path).is_ok());
    let parents: BTreeSet<_> =
        paths.iter().filter(|path| !is_text(path)).map(|path| parent(path)).collect();
    format!(
        "ARRAY(SELECT CASE WHEN is_text THEN convert_from(decode(hex, 'hex'), getdatabaseencoding()) \
                           ELSE listed END \
             FROM unnest({}, {}) WITH ORDINALITY wanted(hex, is_text, number) \
             LEFT JOIN (SELECT DISTINCT (parent || '/' || name) COLLATE \"C\" \
                        FROM unnest({}) parent, pg_ls_dir(parent, true, false) name) found(listed) \
                 ON textsend(listed) = decode(hex, 'hex') \
             ORDER BY number)",
        literal(paths.iter().map(|path| hex::encode(dotted(path))), "text"),
        literal(paths.iter().map(|path| is_text(path)), "bool"),
        array(&Vec::from_iter(parents), is_utf8),
    )
}

pub(super) fn number_array(numbers: impl Iterator<Item = u64>) -> String {
    literal(numbers, "int8")
}

/// `items` must need no quoting.
fn literal(items: impl Iterator<Item = impl Display>, type_name: &str) -> String {
    let items: Vec<_> = items.map(|item| item.to_string()).collect();
    format!("'{{{}}}'::{type_name}[]", items.join(","))
}

/// The dot gives the data directory a name, and keeps a file called `NULL` from being taken for none.
fn dotted(path: &[u8]) -> Vec<u8> {
    if path.is_empty() { b".".into() } else { [b"./", path].concat() }
}
