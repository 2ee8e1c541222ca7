//! `pg_hba.conf`: its syntax, and which connections a line applies to.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};

use wakeline_settings::{Settings, read_text};
use wakeline_types::{Result, SqlState};

pub const RULES_FILE: &str = "pg_hba.conf";

/// The `pg_hba.conf` of a new cluster. These rules also apply if the file is missing.
pub const SAMPLE_RULES: &str = "\
# Who may connect, over the PostgreSQL protocol or gRPC. The first line that matches decides, and
# with none the connection is refused. SELECT pg_reload_conf() or SIGHUP applies a change.
#
# TYPE      host, hostssl (only with TLS) or hostnossl
# DATABASE  names, all, sameuser or samerole; or replication, for standbys and base backups
# USER      names or all; +name for the members of a role
# ADDRESS   a range such as 10.0.0.0/8, samehost or all
# METHOD    scram-sha-256, trust (no password) or reject

# TYPE  DATABASE     USER  ADDRESS       METHOD
host    all          all   127.0.0.1/32  trust
host    all          all   ::1/128       trust
host    replication  all   127.0.0.1/32  trust
host    replication  all   ::1/128       trust
";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    Trust,
    Scram,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target<'a> {
    Database(&'a str),
    /// Physical replication or a base backup. Logical replication connects to a database instead.
    Replication,
}

/// A connection attempt, with everything that a rule can match on.
#[derive(Clone, Copy)]
pub struct Attempt<'a> {
    pub address: IpAddr,
    pub encrypted: bool,
    pub user: &'a str,
    /// The user's own role, and every role of which it is a member.
    pub groups: &'a [String],
    pub target: Target<'a>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Word {
    pub text: String,
    /// A quoted word is always a name, never a keyword such as `all`.
    quoted: bool,
}

impl Word {
    fn keyword(&self) -> &str {
        if self.quoted { "" } else { &self.text }
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Address {
    Range {
        base: IpAddr,
        mask: IpAddr,
    },
    /// `all`, `samehost` or `localhost`; or empty, on a line for Unix-domain sockets.
    Keyword(String),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub kind: String,
    pub databases: Vec<Word>,
    pub users: Vec<Word>,
    address: Address,
    pub method_name: String,
}

/// What is wrong with a line.
type Fault = String;

pub struct RulesFile {
    /// The file's path, or `None` if the default file is missing and [`SAMPLE_RULES`] apply
    /// instead.
    pub path: Option<PathBuf>,
    /// Each rule, or its error, with the number of the line on which it starts.
    pub lines: Vec<(u32, Result<Rule, Fault>)>,
}

impl RulesFile {
    pub fn read(settings: &Settings) -> Result<RulesFile> {
        let path = Path::new(&settings.data_directory).join(&settings.hba_file);
        let optional = settings.hba_file == RULES_FILE && !path.is_symlink();
        match read_text(&path) {
            Err(absent) if absent.code == SqlState::UNDEFINED_FILE && optional => {
                Ok(RulesFile { path: None, lines: parse(SAMPLE_RULES) })
            }
            text => Ok(RulesFile { lines: parse(&text?), path: Some(path) }),
        }
    }
}

pub(crate) fn parse(text: &str) -> Vec<(u32, Result<Rule, Fault>)> {
    let mut lines = (1..).zip(text.lines());
    let mut rules = Vec::new();
    while let Some((number, first)) = lines.next() {
        let mut line = first.to_owned();
        while line.ends_with('\\') {
            line.pop();
            line.extend(lines.next().map(|(_, next)| next));
        }
        match fields(&line) {
            Ok(fields) if fields.is_empty() => {}
            fields => rules.push((number, fields.and_then(Rule::parse))),
        }
    }
    rules
}

/// Splits a line into fields at whitespace, and each field into words at commas.
fn fields(line: &str) -> Result<Vec<Vec<Word>>, Fault> {
    let mut fields: Vec<Vec<Word>> = Vec::new();
    let mut continues = false;
    let mut rest = line.chars().peekable();
    loop {
        while rest.next_if(|next| next.is_whitespace()).is_some() {}
        if matches!(rest.peek(), None | Some('#')) {
            return Ok(fields);
        }
        let mut word = Word::default();
        let mut inside = false;
        let is_part = |next: &char| !next.is_whitespace() && !",#".contains(*next);
        while let Some(next) = rest.next_if(|next| inside || is_part(next)) {
            match next {
                '"' if inside && rest.next_if_eq(&'"').is_some() => word.text.push('"'),
                '"' => {
                    inside = !inside;
                    word.quoted |= word.text.is_empty();
                }
                '“' | '”' if !inside => return Err("a quote is curly: use a plain \"".into()),
                char::REPLACEMENT_CHARACTER => return Err("the line is not UTF-8".into()),
                _ => word.text.push(next),
            }
        }
        if inside {
            return Err("a closing quote is missing".into());
        }
        if word.text.is_empty() {
            return Err("a name is missing before a comma, or between quotes".into());
        }
        match fields.last_mut().filter(|_| continues) {
            Some(field) => field.push(word),
            None => fields.push(vec![word]),
        }
        continues = rest.next_if_eq(&',').is_some();
    }
}

fn bits(address: IpAddr) -> u128 {
    match address {
        IpAddr::V4(address) => address.to_bits().into(),
        IpAddr::V6(address) => address.to_bits(),
    }
}

fn single(field: Option<Vec<Word>>, what: &str) -> Result<String, Fault> {
    match field.as_deref() {
        None => Err(format!("the line ends before its {what}")),
        Some([word]) => Ok(word.text.clone()),
        Some(_) => Err(format!("the line has more than one {what}")),
    }
}

fn names(field: Option<Vec<Word>>, what: &str) -> Result<Vec<Word>, Fault> {
    let words = field.ok_or_else(|| format!("the line ends before its {what}"))?;
    let special = |word: &&Word| word.text.starts_with('/') || word.keyword().starts_with('@');
    match words.iter().find(special) {
        Some(word) => {
            Err(format!("a pattern or a file, as in \"{}\", is not supported", word.text))
        }
        None => Ok(words),
    }
}

impl Address {
    fn parse(fields: &mut impl Iterator<Item = Vec<Word>>) -> Result<Address, Fault> {
        let text = single(fields.next(), "address")?;
        if ["all", "samehost", "localhost"].contains(&text.as_str()) {
            return Ok(Address::Keyword(text));
        }
        let (base, length) = text.split_once('/').map_or((&*text, None), |(a, b)| (a, Some(b)));
        let base: IpAddr = base.parse().map_err(|_| {
            format!("address \"{text}\" is not a range such as 10.0.0.0/8, all or samehost")
        })?;
        let ones = |width: u32| {
            let length: u32 = length?.parse().ok().filter(|length| *length <= width)?;
            Some(u128::MAX.checked_shl(width - length).unwrap_or(0))
        };
        let mask = match (length, base) {
            (None, _) => single(fields.next(), "mask")?.parse().ok(),
            (_, IpAddr::V4(_)) => ones(32).map(|bits| Ipv4Addr::from_bits(bits as u32).into()),
            (_, IpAddr::V6(_)) => ones(128).map(|bits| Ipv6Addr::from_bits(bits).into()),
        };
        let mask = mask.filter(|mask: &IpAddr| mask.is_ipv4() == base.is_ipv4());
        mask.map(|mask| Address::Range { base, mask }).ok_or_else(|| {
            format!("address \"{text}\" has no valid mask, such as /32 for one IPv4 host")
        })
    }

    fn includes(&self, address: IpAddr) -> bool {
        match self {
            Address::Range { base, mask } => {
                base.is_ipv4() == address.is_ipv4()
                    && (bits(*base) ^ bits(address)) & bits(*mask) == 0
            }
            Address::Keyword(word) => match word.as_str() {
                "all" => true,
                "samehost" => is_localhost(address) || is_of_an_interface(address),
                _ => is_localhost(address),
            },
        }
    }
}

/// Whether `address` is exactly 127.0.0.1 or ::1. The rest of 127.0.0.0/8 does not count, because a
/// service mesh forwards remote connections from addresses in that range.
fn is_localhost(address: IpAddr) -> bool {
    address == Ipv4Addr::LOCALHOST || address == Ipv6Addr::LOCALHOST
}

fn is_of_an_interface(address: IpAddr) -> bool {
    if_addrs::get_if_addrs().is_ok_and(|all| all.iter().any(|interface| interface.ip() == address))
}

impl Rule {
    fn parse(fields: Vec<Vec<Word>>) -> Result<Rule, Fault> {
        let mut fields = fields.into_iter();
        let kind = single(fields.next(), "connection type")?;
        // The server accepts no Unix-domain or GSSAPI connections, so the method and the options of
        // such a line are not checked.
        let inert = match kind.as_str() {
            "local" | "hostgssenc" => true,
            "host" | "hostssl" | "hostnossl" | "hostnogssenc" => false,
            _ if kind.starts_with("include") => return Err(format!("{kind} is not supported")),
            _ => return Err(format!("invalid connection type \"{kind}\"")),
        };
        let databases = names(fields.next(), "database")?;
        let users = names(fields.next(), "user")?;
        let address = match kind.as_str() {
            "local" => Address::Keyword(String::new()),
            _ => Address::parse(&mut fields)?,
        };
        let method_name = single(fields.next(), "authentication method")?;
        if !inert
            && !["trust", "reject", "scram-sha-256", "md5", "password"].contains(&&*method_name)
        {
            return Err(format!(
                "authentication method \"{method_name}\" is none of scram-sha-256, trust and reject"
            ));
        }
        if !inert && fields.next().is_some() {
            return Err("options after the authentication method are not supported".into());
        }
        Ok(Rule { kind, databases, users, address, method_name })
    }

    /// The authentication method, or `None` for `reject`. Every password method uses SCRAM.
    pub(crate) fn method(&self) -> Option<Method> {
        match self.method_name.as_str() {
            "trust" => Some(Method::Trust),
            "reject" => None,
            _ => Some(Method::Scram),
        }
    }

    pub(crate) fn applies_to(&self, attempt: &Attempt) -> bool {
        let is_member = |role: &str| attempt.groups.iter().any(|group| group == role);
        let kind_fits = match self.kind.as_str() {
            "host" | "hostnogssenc" => true,
            "hostssl" => attempt.encrypted,
            "hostnossl" => !attempt.encrypted,
            _ => false,
        };
        let is_target = |word: &Word| match (attempt.target, word.keyword()) {
            (Target::Replication, keyword) => keyword == "replication",
            (_, "replication") => false,
            (_, "all") => true,
            (Target::Database(name), "sameuser") => name == attempt.user,
            (Target::Database(name), "samerole" | "samegroup") => is_member(name),
            (Target::Database(name), _) => name == word.text,
        };
        let is_user = |word: &Word| match word.keyword().strip_prefix('+') {
            Some(role) => is_member(role),
            None => word.keyword() == "all" || word.text == attempt.user,
        };
        kind_fits
            && self.databases.iter().any(is_target)
            && self.users.iter().any(is_user)
            && self.address.includes(attempt.address.to_canonical())
    }

    /// Whether this rule can apply to some connection from `address`.
    pub(crate) fn covers(&self, address: IpAddr) -> bool {
        !["local", "hostgssenc"].contains(&&*self.kind)
            && self.address.includes(address.to_canonical())
    }

    /// Whether some connection of this kind could match the rule.
    pub(crate) fn concerns(&self, is_physical: bool) -> bool {
        self.databases.iter().any(|word| (word.keyword() == "replication") == is_physical)
    }

    /// Whether every connection of this kind matches the rule, if its address does.
    pub(crate) fn is_for_everyone(&self, is_physical: bool) -> bool {
        let has = |words: &[Word], keyword| words.iter().any(|word| word.keyword() == keyword);
        let every_target = if is_physical { "replication" } else { "all" };
        self.kind == "host" && has(&self.databases, every_target) && has(&self.users, "all")
    }

    pub fn address_and_mask(&self) -> (Option<String>, Option<String>) {
        match &self.address {
            Address::Range { base, mask } => (Some(base.to_string()), Some(mask.to_string())),
            Address::Keyword(word) => ((!word.is_empty()).then(|| word.clone()), None),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_applies_by_its_type_database_user_and_address() {
        let attempt = Attempt {
            address: "::ffff:10.1.2.3".parse().unwrap(),
            encrypted: false,
            user: "ann",
            groups: &["ann".into(), "staff".into()],
            target: Target::Database("shop"),
        };
        for (line, applies) in [
            ("host all all 0.0.0.0/0 trust", true),
            ("hostnossl a, shop \\\n +staff 10.1.0.0 255.255.0.0 md5 # why", true),
            ("host \"shop\" bob,\"ann\" all reject", true),
            ("host all all 10.1.2.4/32 trust", false),
            ("host all all ::/0 trust", false),
            ("host all all localhost trust", false),
            ("hostssl all all all trust", false),
            ("host replication,sameuser,samerole all all trust", false),
            ("host \"all\" all all trust", false),
            ("host all \"+staff\" all trust", false),
            ("local all all peer map=x", false),
        ] {
            assert_eq!(parse(line)[0].1.as_ref().unwrap().applies_to(&attempt), applies, "{line}");
        }
        let standby = Attempt { target: Target::Replication, ..attempt };
        assert!(!parse("host all all all trust")[0].1.as_ref().unwrap().applies_to(&standby));
    }

    #[test]
    fn of_the_loopback_range_only_the_usual_address_is_this_machine() {
        for text in [SAMPLE_RULES, "host all all localhost trust", "host all all samehost trust"] {
            let covers = |address: &str| {
                let mut rules = parse(text).into_iter().map(|(_, rule)| rule.unwrap());
                rules.any(|rule| rule.covers(address.parse().unwrap()))
            };
            assert!(covers("127.0.0.1") && covers("::1") && covers("::ffff:127.0.0.1"), "{text}");
            assert!(!covers("127.0.0.6") && !covers("::ffff:127.0.0.6"), "{text}");
            assert!(!covers("0.0.0.0") && !covers("192.0.2.77"), "{text}");
        }
    }

    #[test]
    fn a_faulty_line_is_numbered_and_explained() {
        for (line, cause) in [
            ("host all all 127.0.0.1 trust", "mask"),
            ("host all all 127.0.0.1/33 trust", "mask"),
            ("host all all db.example.com trust", "range"),
            ("host all all ::1/128", "method"),
            ("host all all all ldap", "ldap"),
            ("hostssl all all all trust clientcert=verify-full", "options"),
            ("host all “ann” all reject", "curly"),
            ("host all /^a all reject", "pattern"),
            ("host \"all all all trust", "quote"),
            ("HOST all all all trust", "type"),
        ] {
            let (number, rule) = parse(&format!("# one\n\n{line}")).remove(0);
            assert!(number == 3 && rule.unwrap_err().contains(cause), "{line}");
        }
    }
}
