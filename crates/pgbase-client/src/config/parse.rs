//! Connection strings. Errors never quote the input, which may hold a password.

type Pairs = Vec<(Vec<u8>, Vec<u8>)>;
type Parsed<T> = Result<T, &'static str>;

pub(super) fn pairs(text: &str) -> Parsed<Pairs> {
    match text.strip_prefix("postgresql://").or_else(|| text.strip_prefix("postgres://")) {
        Some(rest) => uri(rest),
        None => keywords(text),
    }
}

/// White space as C has it, which includes the vertical tab.
pub(super) fn is_space(character: char) -> bool {
    character.is_ascii_whitespace() || character == '\x0b'
}

fn keywords(mut text: &str) -> Parsed<Pairs> {
    let mut pairs = Vec::new();
    while !text.trim_matches(is_space).is_empty() {
        let (keyword, rest) = text
            .split_once('=')
            .map(|(keyword, rest)| (keyword.trim_matches(is_space), rest))
            .filter(|(keyword, _)| !keyword.contains(is_space))
            .ok_or("missing \"=\" after a keyword in the connection string")?;
        if keyword.contains("://") {
            return Err("a URI must start with postgresql:// or postgres://");
        }
        let rest = rest.trim_start_matches(is_space);
        let quoted = rest.starts_with('\'');
        let mut characters = rest[usize::from(quoted)..].chars();
        let mut value = String::new();
        loop {
            match characters.next() {
                Some('\\') => value.extend(characters.next()),
                Some('\'') if quoted => break,
                Some(space) if !quoted && is_space(space) => break,
                Some(character) => value.push(character),
                None if quoted => return Err("unterminated quote in the connection string"),
                None => break,
            }
        }
        pairs.push((keyword.into(), value.into()));
        text = characters.as_str();
    }
    Ok(pairs)
}

fn uri(text: &str) -> Parsed<Pairs> {
    // A password may hold a bare `?`, but not a bare `/`.
    let with_credentials = text.split_once('@').filter(|(before, _)| !before.contains('/'));
    let (credentials, text) = with_credentials.unwrap_or(("", text));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (text, query) = text.split_once('?').unwrap_or((text, ""));
    let (addresses, database) = text.split_once('/').unwrap_or((text, ""));
    let (hosts, ports): (Vec<_>, Vec<_>) =
        addresses.split(',').map(host_and_port).collect::<Parsed<_>>()?;

    let mut pairs = Vec::new();
    let parts = [
        ("user", user),
        ("password", password),
        ("host", &hosts.join(",")),
        ("port", &ports.join(",")),
        ("dbname", database),
    ];
    for (keyword, value) in parts {
        pairs.push((keyword.into(), decode(value)?));
    }
    for parameter in query.split_terminator('&') {
        let (keyword, value) =
            parameter.split_once('=').ok_or("missing \"=\" in a parameter of the URI")?;
        if value.contains('=') {
            return Err("a second \"=\" in a parameter of the URI; write it as %3D");
        }
        pairs.push(match (decode(keyword)?, decode(value)?) {
            // As JDBC spells it.
            (keyword, value) if keyword == b"ssl" && value == b"true" => {
                ("sslmode".into(), "require".into())
            }
            pair => pair,
        });
    }
    Ok(pairs)
}

fn host_and_port(address: &str) -> Parsed<(&str, &str)> {
    let Some(bracketed) = address.strip_prefix('[') else {
        return Ok(address.split_once(':').unwrap_or((address, "")));
    };
    match bracketed.split_once(']') {
        Some((host, "")) if !host.is_empty() => Ok((host, "")),
        Some((host, rest)) if !host.is_empty() && rest.starts_with(':') => Ok((host, &rest[1..])),
        _ => Err("malformed IPv6 address in the URI"),
    }
}

fn decode(text: &str) -> Parsed<Vec<u8>> {
    const INVALID: &str = "invalid percent-encoding in the URI";
    let text = text.trim_matches(' ');
    if text.contains(' ') {
        return Err("a space in the URI; write it as %20");
    }
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or(""));
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2).ok_or(INVALID)?;
        let byte = u8::from_str_radix(digits, 16).ok().filter(|_| !digits.starts_with('+'));
        bytes.push(byte.ok_or(INVALID)?);
        bytes.extend_from_slice(rest.as_bytes());
    }
    Ok(bytes)
}
