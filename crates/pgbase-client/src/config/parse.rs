//! Connection strings. Errors never quote the input, which may hold a password.

type Pairs = Vec<(String, String)>;

pub(super) fn pairs(text: &str) -> Result<Pairs, &'static str> {
    match text.strip_prefix("postgresql://").or_else(|| text.strip_prefix("postgres://")) {
        Some(rest) => uri(rest),
        None => keywords(text),
    }
}

fn keywords(mut text: &str) -> Result<Pairs, &'static str> {
    let mut pairs = Vec::new();
    while !text.trim().is_empty() {
        let (keyword, rest) = text
            .split_once('=')
            .filter(|(keyword, _)| !keyword.trim().contains(char::is_whitespace))
            .ok_or("missing \"=\" after a keyword in the connection string")?;
        let rest = rest.trim_start();
        let quoted = rest.starts_with('\'');
        let mut characters = rest[usize::from(quoted)..].chars();
        let mut value = String::new();
        loop {
            match characters.next() {
                Some('\\') => value.extend(characters.next()),
                Some('\'') if quoted => break,
                Some(space) if !quoted && space.is_ascii_whitespace() => break,
                Some(character) => value.push(character),
                None if quoted => return Err("unterminated quote in the connection string"),
                None => break,
            }
        }
        pairs.push((keyword.trim().into(), value));
        text = characters.as_str();
    }
    Ok(pairs)
}

fn uri(text: &str) -> Result<Pairs, &'static str> {
    let (text, query) = text.split_once('?').unwrap_or((text, ""));
    let (authority, database) = text.split_once('/').unwrap_or((text, ""));
    let (credentials, address) = authority.split_once('@').unwrap_or(("", authority));
    let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
    let (host, port) = match address.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
        None => address.split_once(':').unwrap_or((address, "")),
    };
    let parts = [
        ("user", user),
        ("password", password),
        ("host", host),
        ("port", port),
        ("dbname", database),
    ];
    let parts = parts.into_iter().filter(|(_, value)| !value.is_empty()).map(Some);
    let parameters = query.split_terminator('&').map(|parameter| parameter.split_once('='));
    parts
        .chain(parameters)
        .map(|pair| {
            let (keyword, value) = pair.ok_or("missing \"=\" in a parameter of the URI")?;
            Ok((decode(keyword)?, decode(value)?))
        })
        .collect()
}

fn decode(text: &str) -> Result<String, &'static str> {
    const INVALID: &str = "invalid percent-encoding in the URI";
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or(""));
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2).ok_or(INVALID)?;
        bytes.push(u8::from_str_radix(digits, 16).map_err(|_| INVALID)?);
        bytes.extend_from_slice(rest.as_bytes());
    }
    String::from_utf8(bytes).map_err(|_| INVALID)
}
