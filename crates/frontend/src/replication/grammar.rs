//! The grammar of replication commands. Keywords are upper case, and unquoted names are folded to
//! lower case.

use wakeline_types::{Error, Lsn, Result, SqlState, TimelineId};

use super::lexer::{Lexer, Token, leading_word, syntax_error};
use super::options::OptionList;

const MAX_COMMAND_BYTES: usize = 1 << 20;

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Command {
    IdentifySystem,
    TimelineHistory(TimelineId),
    CreateSlot(CreateSlot),
    ReadSlot { name: String },
    AlterSlot { name: String, options: OptionList },
    DropSlot { name: String, wait: bool },
    Start(Start),
    BaseBackup(OptionList),
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct CreateSlot {
    pub name: String,
    pub temporary: bool,
    /// `None` for a physical slot.
    pub plugin: Option<String>,
    pub options: OptionList,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Start {
    Physical { slot: Option<String>, start: Lsn, timeline: Option<TimelineId> },
    Logical { slot: String, start: Lsn, options: OptionList },
}

/// The syntax of one command. Its first word, `keyword`, is also its command tag.
struct Rule {
    keyword: &'static str,
    usage: &'static str,
    parse: fn(&mut Parser<'_>) -> Result<Command>,
}

const RULES: [Rule; 9] = [
    Rule { keyword: "IDENTIFY_SYSTEM", usage: "", parse: |_| Ok(Command::IdentifySystem) },
    Rule {
        keyword: "TIMELINE_HISTORY",
        usage: " timeline",
        parse: |parser| parser.timeline().map(Command::TimelineHistory),
    },
    Rule {
        keyword: "CREATE_REPLICATION_SLOT",
        usage: " name [TEMPORARY] {PHYSICAL | LOGICAL plugin} [(option [value], ...)]",
        parse: |parser| parser.create_slot().map(Command::CreateSlot),
    },
    Rule {
        keyword: "READ_REPLICATION_SLOT",
        usage: " name",
        parse: |parser| Ok(Command::ReadSlot { name: parser.name()? }),
    },
    Rule {
        keyword: "DROP_REPLICATION_SLOT",
        usage: " name [WAIT]",
        parse: |parser| {
            Ok(Command::DropSlot { name: parser.name()?, wait: parser.keyword("WAIT")? })
        },
    },
    Rule {
        keyword: "START_REPLICATION",
        usage: " {[SLOT name] [PHYSICAL] position [TIMELINE timeline] \
                | SLOT name LOGICAL position [(option [value], ...)]}",
        parse: |parser| parser.start().map(Command::Start),
    },
    Rule {
        keyword: "BASE_BACKUP",
        usage: " [(option [value], ...)]",
        parse: |parser| parser.options().map(Command::BaseBackup),
    },
    Rule {
        keyword: "ALTER_REPLICATION_SLOT",
        usage: " name (option [value], ...)",
        parse: |parser| Ok(Command::AlterSlot { name: parser.name()?, options: parser.options()? }),
    },
    Rule {
        keyword: "UPLOAD_MANIFEST",
        usage: "",
        parse: |_| {
            Err(Error::unsupported("UPLOAD_MANIFEST")
                .hint("Take a full backup instead of an incremental one."))
        },
    },
];

/// The keywords that clients older than PostgreSQL 15 use for a slot's options.
const OLD_SLOT_OPTIONS: [(&str, &str, Option<&str>); 5] = [
    ("RESERVE_WAL", "reserve_wal", None),
    ("TWO_PHASE", "two_phase", None),
    ("EXPORT_SNAPSHOT", "snapshot", Some("export")),
    ("NOEXPORT_SNAPSHOT", "snapshot", Some("nothing")),
    ("USE_SNAPSHOT", "snapshot", Some("use")),
];

/// The rule for the first word of `text`, and what follows that word.
fn rule_for(text: &str) -> Option<(&'static Rule, &str)> {
    let text = text.trim_ascii_start();
    let word = leading_word(text);
    RULES.iter().find(|rule| rule.keyword == word).map(|rule| (rule, &text[word.len()..]))
}

/// Whether `text` belongs to this grammar. If not, it is SQL, as `SHOW` is.
pub(crate) fn is_command(text: &str) -> bool {
    rule_for(text).is_some()
}

/// The command's tag, and the command.
pub(super) fn parse(text: &str) -> Result<(&'static str, Command)> {
    if text.len() > MAX_COMMAND_BYTES {
        let message = "a replication command can be at most 1 MB long";
        return Err(Error::new(SqlState::PROGRAM_LIMIT_EXCEEDED, message));
    }
    let (rule, rest) = rule_for(text).ok_or_else(|| syntax_error("not a replication command"))?;
    let mut parser = Parser { rule, lexer: Lexer::new(rest), token: Token::End, spelling: "" };
    parser.advance()?;
    let command = (rule.parse)(&mut parser)?;
    parser.accept(Token::Symbol(';'))?;
    parser.expect(Token::End)?;
    Ok((rule.keyword, command))
}

struct Parser<'a> {
    rule: &'static Rule,
    lexer: Lexer<'a>,
    /// The next token, and its text.
    token: Token<'a>,
    spelling: &'a str,
}

impl Parser<'_> {
    fn create_slot(&mut self) -> Result<CreateSlot> {
        let name = self.name()?;
        let temporary = self.keyword("TEMPORARY")?;
        let plugin = if self.keyword("LOGICAL")? {
            Some(self.name()?)
        } else {
            self.expect(Token::Word("PHYSICAL"))?;
            None
        };
        let options =
            if self.token == Token::Symbol('(') { self.options()? } else { self.old_options()? };
        Ok(CreateSlot { name, temporary, plugin, options })
    }

    fn start(&mut self) -> Result<Start> {
        match self.keyword("SLOT")?.then(|| self.name()).transpose()? {
            Some(slot) if self.keyword("LOGICAL")? => {
                Ok(Start::Logical { slot, start: self.position()?, options: self.options()? })
            }
            slot => {
                self.keyword("PHYSICAL")?;
                let start = self.position()?;
                let timeline = self.keyword("TIMELINE")?.then(|| self.timeline()).transpose()?;
                Ok(Start::Physical { slot, start, timeline })
            }
        }
    }

    /// A list in parentheses, or nothing.
    fn options(&mut self) -> Result<OptionList> {
        let mut options = Vec::new();
        let mut more = self.accept(Token::Symbol('('))?;
        while more {
            options.push((self.name()?, self.option_value()?));
            more = self.accept(Token::Symbol(','))?;
            if !more {
                self.expect(Token::Symbol(')'))?;
            }
        }
        Ok(options)
    }

    fn option_value(&mut self) -> Result<Option<String>> {
        let value = match &self.token {
            Token::Word(_) | Token::QuotedName(_) => return self.name().map(Some),
            Token::String(text) => text.clone(),
            Token::Number(digits) => (*digits).to_owned(),
            _ => return Ok(None),
        };
        self.advance().map(|()| Some(value))
    }

    fn old_options(&mut self) -> Result<OptionList> {
        let mut options = Vec::new();
        while let Some((_, name, value)) =
            OLD_SLOT_OPTIONS.into_iter().find(|(keyword, ..)| self.token == Token::Word(keyword))
        {
            options.push((name.to_owned(), value.map(str::to_owned)));
            self.advance()?;
        }
        Ok(options)
    }

    fn name(&mut self) -> Result<String> {
        let name = match &self.token {
            Token::Word(word) => word.to_ascii_lowercase(),
            Token::QuotedName(name) => name.clone(),
            _ => return Err(self.unexpected()),
        };
        self.advance().map(|()| name)
    }

    fn position(&mut self) -> Result<Lsn> {
        let Token::Position(position) = self.token else { return Err(self.unexpected()) };
        self.advance().map(|()| position)
    }

    fn timeline(&mut self) -> Result<TimelineId> {
        let Token::Number(digits) = self.token else { return Err(self.unexpected()) };
        match digits.parse() {
            Ok(number @ 1..) => self.advance().map(|()| TimelineId(number)),
            _ => Err(syntax_error(format!("invalid timeline {digits}"))),
        }
    }

    fn keyword(&mut self, keyword: &str) -> Result<bool> {
        self.accept(Token::Word(keyword))
    }

    /// Consumes the next token if it is `wanted`, and returns whether it was.
    fn accept(&mut self, wanted: Token<'_>) -> Result<bool> {
        if self.token == wanted { self.advance().map(|()| true) } else { Ok(false) }
    }

    fn expect(&mut self, wanted: Token<'_>) -> Result<()> {
        if self.accept(wanted)? { Ok(()) } else { Err(self.unexpected()) }
    }

    fn advance(&mut self) -> Result<()> {
        (self.token, self.spelling) = self.lexer.next()?;
        Ok(())
    }

    fn unexpected(&self) -> Error {
        let error = match self.token {
            Token::End => syntax_error("syntax error at end of input"),
            _ => syntax_error(format!("syntax error at or near \"{}\"", self.spelling)),
        };
        error.hint(format!("Write {}{}.", self.rule.keyword, self.rule.usage))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn command(text: &str) -> Command {
        parse(text).unwrap().1
    }

    fn options(pairs: &[(&str, Option<&str>)]) -> OptionList {
        pairs.iter().map(|(name, value)| ((*name).into(), value.map(Into::into))).collect()
    }

    #[test]
    fn only_the_first_word_tells_a_command_from_sql() {
        assert!(is_command(" \nIDENTIFY_SYSTEM;") && is_command("BASE_BACKUP(WAL)"));
        for sql in ["", "SHOW port", "identify_system", "BASE_BACKUPS", "SELECT 'BASE_BACKUP'"] {
            assert!(!is_command(sql));
        }
    }

    #[test]
    fn old_and_new_slot_options_mean_the_same() {
        assert_eq!(
            command("CREATE_REPLICATION_SLOT S TEMPORARY LOGICAL p TWO_PHASE NOEXPORT_SNAPSHOT"),
            command(
                r#"CREATE_REPLICATION_SLOT "s"  TEMPORARY LOGICAL "p" ( TWO_PHASE, SNAPSHOT 'nothing');"#
            ),
        );
    }

    #[test]
    fn streams_start_in_every_spelling() {
        assert_eq!(
            command("START_REPLICATION A/00000010"),
            Command::Start(Start::Physical {
                slot: None,
                start: Lsn(0xA_0000_0010),
                timeline: None
            })
        );
        let slot = Some("logical".into());
        let timeline = Some(TimelineId(2));
        assert_eq!(
            command("START_REPLICATION SLOT logical PHYSICAL 0/1 TIMELINE 2"),
            Command::Start(Start::Physical { slot, start: Lsn(1), timeline })
        );
        let options = options(&[
            ("a-B", None),
            ("c", Some("it's \"é\"")),
            ("d", Some("7")),
            ("e", Some("on")),
        ]);
        assert_eq!(
            command(
                r#"START_REPLICATION SLOT "a""b" LOGICAL 0/0 ("a-B", C 'it''s "é"', d 7, e ON)"#
            ),
            Command::Start(Start::Logical { slot: "a\"b".into(), start: Lsn::ZERO, options })
        );
    }

    #[test]
    fn mistakes_are_syntax_errors() {
        for text in [
            "IDENTIFY_SYSTEM; SELECT 1",
            "TIMELINE_HISTORY 0",
            "TIMELINE_HISTORY 99999999999",
            "CREATE_REPLICATION_SLOT s",
            "CREATE_REPLICATION_SLOT s PHYSICAL ()",
            "DROP_REPLICATION_SLOT \"s",
            "START_REPLICATION LOGICAL 0/0",
            "START_REPLICATION 0/",
            "START_REPLICATION 123456789/é",
            "BASE_BACKUP (WAL,",
        ] {
            assert_eq!(parse(text).unwrap_err().code, SqlState::SYNTAX_ERROR, "{text}");
        }
    }
}
