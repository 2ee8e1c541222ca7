//! The table of types.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use wakeline_types::{Error, Oid, SqlState};

/// A family of types among which the binder may choose a common one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Category {
    Boolean,
    Number,
    String,
    DateTime,
    Timespan,
    Array,
    Other,
    /// The types that no stored value has.
    Pseudo,
}

struct Facts {
    oid: u32,
    name: &'static str,
    sql_name: &'static str,
    length: i16,
    category: Category,
    storable: bool,
}

macro_rules! types {
    ($($variant:ident $oid:literal $name:literal $sql:literal $length:literal $category:ident
       $storable:literal;)*) => {
        /// The catalog stores a type under its [`name`](Type::name).
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Type {
            $(#[serde(rename = $name)] $variant,)*
        }

        impl Type {
            pub const ALL: &[Type] = &[$(Type::$variant),*];

            const fn facts(self) -> &'static Facts {
                match self {
                    $(Type::$variant => &Facts {
                        oid: $oid,
                        name: $name,
                        sql_name: $sql,
                        length: $length,
                        category: Category::$category,
                        storable: $storable,
                    },)*
                }
            }
        }
    };
}

types! {
//  variant      oid   name           name in SQL                 length  category  storable
    Bool         16    "bool"         "boolean"                   1       Boolean   true;
    Int2         21    "int2"         "smallint"                  2       Number    true;
    Int4         23    "int4"         "integer"                   4       Number    true;
    Int8         20    "int8"         "bigint"                    8       Number    true;
    Numeric      1700  "numeric"      "numeric"                   -1      Number    true;
    Float8       701   "float8"       "double precision"          8       Number    true;
    Oid          26    "oid"          "oid"                       4       Number    true;
    Text         25    "text"         "text"                      -1      String    true;
    Name         19    "name"         "name"                      64      String    true;
    Bytea        17    "bytea"        "bytea"                     -1      Other     true;
    Timestamptz  1184  "timestamptz"  "timestamp with time zone"  8       DateTime  true;
    Interval     1186  "interval"     "interval"                  16      Timespan  true;
    PgLsn        3220  "pg_lsn"       "pg_lsn"                    8       Other     true;
    Xid          28    "xid"          "xid"                       4       Other     false;
    Xid8         5069  "xid8"         "xid8"                      8       Other     false;
    Inet         869   "inet"         "inet"                      -1      Other     false;
    TextArray    1009  "_text"        "text[]"                    -1      Array     false;
    Record       2249  "record"       "record"                    -1      Pseudo    false;
    Void         2278  "void"         "void"                      4       Pseudo    false;
    Any          2276  "any"          "\"any\""                   4       Pseudo    false;
    Unknown      705   "unknown"      "unknown"                   -2      Pseudo    false;
}

impl Type {
    pub const fn oid(self) -> Oid {
        Oid(self.facts().oid)
    }

    /// The name in `pg_type`, such as `int4`.
    pub const fn name(self) -> &'static str {
        self.facts().name
    }

    /// The name that `format_type` gives, such as `integer`.
    pub const fn sql_name(self) -> &'static str {
        self.facts().sql_name
    }

    /// `pg_type.typlen`: the size in bytes, or negative if it varies.
    pub const fn length(self) -> i16 {
        self.facts().length
    }

    pub const fn category(self) -> Category {
        self.facts().category
    }

    /// Whether a table may have a column, and so a key, of this type.
    pub const fn is_storable(self) -> bool {
        self.facts().storable
    }

    pub fn from_name(name: &str) -> Option<Type> {
        Type::ALL.iter().copied().find(|each| each.name() == name)
    }

    pub fn from_oid(oid: Oid) -> Option<Type> {
        Type::ALL.iter().copied().find(|each| each.oid() == oid)
    }

    pub const fn is_integer(self) -> bool {
        matches!(self, Type::Int2 | Type::Int4 | Type::Int8)
    }

    /// The range of a type whose values are [`Value::Int`](crate::Value::Int).
    pub const fn integer_range(self) -> RangeInclusive<i64> {
        match self {
            Type::Int2 => i16::MIN as i64..=i16::MAX as i64,
            Type::Int4 => i32::MIN as i64..=i32::MAX as i64,
            Type::Oid | Type::Xid => 0..=u32::MAX as i64,
            Type::Xid8 => 0..=i64::MAX,
            _ => i64::MIN..=i64::MAX,
        }
    }

    /// The error for a result that this type cannot hold.
    #[cold]
    pub fn out_of_range(self) -> Error {
        let code = match self.category() {
            Category::DateTime | Category::Timespan => SqlState::DATETIME_FIELD_OVERFLOW,
            _ => SqlState::NUMERIC_VALUE_OUT_OF_RANGE,
        };
        let name = if self == Type::Timestamptz { "timestamp" } else { self.sql_name() };
        Error::new(code, format!("{name} out of range"))
    }

    #[cold]
    pub(crate) fn invalid_input(self, text: &str) -> Error {
        let code = match self.category() {
            Category::DateTime | Category::Timespan => SqlState::INVALID_DATETIME_FORMAT,
            _ => SqlState::INVALID_TEXT_REPRESENTATION,
        };
        Error::new(code, format!("invalid input syntax for type {self}: \"{text}\""))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.sql_name())
    }
}
