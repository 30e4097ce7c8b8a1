//! Turns a member into the blocks that come before its contents.

use tar::{EntryType, Header};

use super::{BLOCK, MAX_NAME, has_overlong_name, number, padding, pax};
use crate::{Error, Member, MemberKind, Result};

/// Appends the header of `member` to `blocks`, after a PAX record if ustar cannot hold it.
pub(super) fn encode(member: &Member, blocks: &mut Vec<u8>) -> Result<()> {
    let refuse = |reason: &str| {
        let path = member.as_path().to_owned();
        Err(Error::UnsupportedMember { path, reason: reason.into() })
    };
    let (path, link) = (member.path(), member.link_target());
    let is_link = matches!(member.kind(), MemberKind::Symlink | MemberKind::HardLink);
    if path.is_empty() || is_link && link.is_empty() {
        return refuse("a tar archive cannot hold an empty name");
    }
    if [path, link, member.user(), member.group()].iter().any(|text| text.contains(&0)) {
        return refuse("a tar archive cannot hold a name with a NUL byte");
    }
    if has_overlong_name(member) {
        return refuse(&format!("a name is over the limit of {MAX_NAME} bytes"));
    }
    let with_slash;
    let name = match (member.kind(), path.ends_with(b"/")) {
        (MemberKind::File, true) => return refuse("a file's name cannot end in a slash"),
        (MemberKind::Directory, false) => {
            with_slash = [path, b"/"].concat();
            &with_slash
        }
        _ => path,
    };

    let mut overflow = Overflow::default();
    let header = fill(member, name, &mut overflow);
    let records = overflow.into_records();
    if !records.is_empty() {
        let carrier = Member::file("PaxHeader", records.len() as u64);
        let mut carrier = fill(&carrier, carrier.path(), &mut Overflow::default());
        carrier.set_entry_type(EntryType::XHeader);
        push_header(blocks, carrier);
        blocks.extend_from_slice(&records);
        blocks.extend_from_slice(&[0; BLOCK][..padding(records.len() as u64)]);
    }
    push_header(blocks, header);
    Ok(())
}

fn fill(member: &Member, name: &[u8], overflow: &mut Overflow) -> Header {
    let mut header = Header::new_ustar();
    header.set_entry_type(match member.kind() {
        MemberKind::File => EntryType::Regular,
        MemberKind::Directory => EntryType::Directory,
        MemberKind::Symlink => EntryType::Symlink,
        MemberKind::HardLink => EntryType::Link,
    });
    let fields = header.as_ustar_mut().expect("the header was made as ustar");
    overflow.text(&mut fields.name, "path", name);
    overflow.text(&mut fields.linkname, "linkpath", member.link_target());
    // Unlike paths, these two must leave room for a NUL.
    overflow.text(&mut fields.uname[..31], "uname", member.user());
    overflow.text(&mut fields.gname[..31], "gname", member.group());
    overflow.number(&mut fields.uid, "uid", member.uid());
    overflow.number(&mut fields.gid, "gid", member.gid());
    // Base-256 has room for every value of these.
    number::write(&mut fields.size, member.size());
    number::write(&mut fields.mtime, member.mtime());
    number::write(&mut fields.mode, member.mode());
    number::write(&mut fields.dev_major, 0);
    number::write(&mut fields.dev_minor, 0);
    header
}

fn push_header(blocks: &mut Vec<u8>, mut header: Header) {
    header.set_cksum();
    blocks.extend_from_slice(header.as_bytes());
}

/// The PAX records for values that do not fit their fields.
#[derive(Default)]
struct Overflow {
    records: Vec<u8>,
    binary: bool,
}

impl Overflow {
    fn text(&mut self, field: &mut [u8], key: &str, value: &[u8]) {
        let fitting = value.len().min(field.len());
        field[..fitting].copy_from_slice(&value[..fitting]);
        if fitting < value.len() {
            pax::push_record(&mut self.records, key, value);
            self.binary |= str::from_utf8(value).is_err();
        }
    }

    fn number(&mut self, field: &mut [u8], key: &str, value: u64) {
        if !number::write(field, value) {
            pax::push_record(&mut self.records, key, value.to_string().as_bytes());
        }
    }

    fn into_records(mut self) -> Vec<u8> {
        // PAX text is UTF-8 unless it says otherwise.
        if self.binary {
            pax::push_record(&mut self.records, "hdrcharset", b"BINARY");
        }
        self.records
    }
}
