//! How a client asks for its backup to be compressed: `COMPRESSION` and `COMPRESSION_DETAIL`.

use std::ops::RangeInclusive;

use wakeline_types::{Error, Result, SqlState};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Algorithm {
    #[default]
    None,
    Gzip,
    Lz4,
    Zstd,
}

impl Algorithm {
    /// The algorithm's range of levels, and the level that selects its default.
    fn levels(self) -> (RangeInclusive<i32>, i32) {
        match self {
            Algorithm::None => (0..=0, 0),
            Algorithm::Gzip => (1..=9, -1),
            Algorithm::Lz4 => (1..=12, 0),
            Algorithm::Zstd => (zstd::compression_level_range(), zstd::DEFAULT_COMPRESSION_LEVEL),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Compression {
    pub(crate) algorithm: Algorithm,
    pub(crate) level: i32,
    /// Only zstd has these two options: the number of threads, and long-distance matching.
    pub(crate) workers: Option<i32>,
    pub(crate) long: Option<bool>,
}

fn invalid(why: impl std::fmt::Display) -> Error {
    Error::new(SqlState::SYNTAX_ERROR, format!("invalid compression specification: {why}"))
        .hint("Give a level, or level=N. For zstd, workers=N and long may follow, after commas.")
}

impl Compression {
    /// `detail` is a level, or a list such as `level=5,workers=2,long`.
    pub fn parse(name: &str, detail: Option<&str>) -> Result<Compression> {
        let algorithm = match name {
            "none" => Algorithm::None,
            "gzip" => Algorithm::Gzip,
            "lz4" => Algorithm::Lz4,
            "zstd" => Algorithm::Zstd,
            _ => {
                let message = format!("unrecognized compression algorithm: \"{name}\"");
                return Err(Error::new(SqlState::SYNTAX_ERROR, message)
                    .hint("Use gzip, lz4, zstd or none."));
            }
        };
        let (levels, default_level) = algorithm.levels();
        let mut wanted = Compression { algorithm, level: default_level, workers: None, long: None };
        if let Some(detail) = detail {
            match detail.trim().parse() {
                Ok(level) => wanted.level = level,
                Err(_) => detail.split(',').try_for_each(|option| wanted.set(option))?,
            }
        }
        let refuse = |why: &str| Err(invalid(format!("compression algorithm \"{name}\" {why}")));
        if wanted.level != default_level && !levels.contains(&wanted.level) {
            let (least, most) = levels.into_inner();
            return match algorithm {
                Algorithm::None => refuse("does not accept a compression level"),
                _ => refuse(&format!(
                    "expects a compression level between {least} and {most} (default at {default_level})"
                )),
            };
        }
        if algorithm != Algorithm::Zstd && wanted.workers.is_some() {
            return refuse("does not accept a worker count");
        }
        if algorithm != Algorithm::Zstd && wanted.long.is_some() {
            return refuse("does not support long-distance mode");
        }
        Ok(wanted)
    }

    fn set(&mut self, option: &str) -> Result<()> {
        let (keyword, value) = match option.split_once('=') {
            Some((keyword, value)) => (keyword.trim(), Some(value.trim())),
            None => (option.trim(), None),
        };
        let must_be =
            |kind| invalid(format!("value for compression option \"{keyword}\" must be {kind}"));
        let integer = || match value {
            Some(digits) => digits.parse().map_err(|_| must_be("an integer")),
            None => Err(invalid(format!("compression option \"{keyword}\" requires a value"))),
        };
        match keyword {
            "level" => self.level = integer()?,
            "workers" => self.workers = Some(integer()?),
            "long" => {
                self.long = match value.map(str::to_ascii_lowercase).as_deref() {
                    None | Some("yes" | "on" | "1") => Some(true),
                    Some("no" | "off" | "0") => Some(false),
                    Some(_) => return Err(must_be("a Boolean value")),
                }
            }
            "" => {
                return Err(invalid("found empty string where a compression option was expected"));
            }
            _ => return Err(invalid(format!("unrecognized compression option: \"{keyword}\""))),
        }
        Ok(())
    }

    /// The archive's file name, whose extension tells the client how to decompress it.
    pub fn archive_name(&self) -> &'static str {
        match self.algorithm {
            Algorithm::None => "base.tar",
            Algorithm::Gzip => "base.tar.gz",
            Algorithm::Lz4 => "base.tar.lz4",
            Algorithm::Zstd => "base.tar.zst",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_detail_is_a_level_or_a_list() {
        let parse = |detail| Compression::parse("zstd", detail).unwrap();
        assert_eq!([None, Some("-5"), Some("level=19")].map(|it| parse(it).level), [3, -5, 19]);
        let listed = parse(Some("level=1,workers=2,long,level=7"));
        assert_eq!((listed.level, listed.workers, listed.long), (7, Some(2), Some(true)));
    }

    #[test]
    fn a_mistake_is_named() {
        for (name, detail, wanted) in [
            ("brotli", "1", "unrecognized compression algorithm"),
            ("none", "1", "does not accept a compression level"),
            ("gzip", "0", "between 1 and 9 (default at -1)"),
            ("lz4", "13", "between 1 and 12 (default at 0)"),
            ("zstd", "23", "between -131072 and 22 (default at 3)"),
            ("gzip", "level=1,", "found empty string"),
            ("gzip", "level", "requires a value"),
            ("gzip", "level=99999999999", "must be an integer"),
            ("gzip", "fast", "unrecognized compression option"),
            ("gzip", "workers=0", "does not accept a worker count"),
            ("lz4", "long=off", "does not support long-distance mode"),
            ("zstd", "long=maybe", "must be a Boolean value"),
        ] {
            let error = Compression::parse(name, Some(detail)).unwrap_err();
            assert!(
                error.code == SqlState::SYNTAX_ERROR && error.message.contains(wanted),
                "{error}"
            );
        }
    }
}
