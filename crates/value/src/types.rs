//! The table of types.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use wakeline_types::{Error, Oid, SqlState};

use crate::UserType;

/// A family of types among which the binder may choose a common one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Category {
    Boolean,
    Number,
    String,
    DateTime,
    Timespan,
    Array,
    Enum,
    Network,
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
    element: Option<Type>,
}

/// What all enums have in common. Each has its own id and names.
const ENUM: Facts = Facts {
    oid: 0,
    name: "",
    sql_name: "",
    length: 4,
    category: Category::Enum,
    storable: true,
    element: None,
};

macro_rules! types {
    ($($variant:ident $oid:literal $name:literal $sql:literal $length:literal $category:ident
       $storable:literal $(, $array:ident $array_oid:literal)?;)*) => {
        /// A SQL type. The catalog stores a built-in one under its [`name`](Type::name). A domain is
        /// no type of its own here, since its values are those of its base type.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(try_from = "Stored", into = "Stored")]
        pub enum Type {
            $($variant, $($array,)?)*
            Enum(UserType),
            EnumArray(UserType),
        }

        impl Type {
            /// The built-in types.
            pub const ALL: &[Type] = &[$(Type::$variant, $(Type::$array,)?)*];

            const fn facts(self) -> &'static Facts {
                match self {
                    $(Type::$variant => &Facts {
                        oid: $oid,
                        name: $name,
                        sql_name: $sql,
                        length: $length,
                        category: Category::$category,
                        storable: $storable,
                        element: None,
                    },
                    $(Type::$array => &Facts {
                        oid: $array_oid,
                        name: concat!("_", $name),
                        sql_name: concat!($sql, "[]"),
                        length: -1,
                        category: Category::Array,
                        storable: $storable,
                        element: Some(Type::$variant),
                    },)?)*
                    Type::Enum(_) => &ENUM,
                    Type::EnumArray(_) => &Facts { length: -1, category: Category::Array, ..ENUM },
                }
            }

            /// The type of arrays of this one, if there is any.
            pub const fn array(self) -> Option<Type> {
                match self {
                    $($(Type::$variant => Some(Type::$array),)?)*
                    Type::Enum(ty) => Some(Type::EnumArray(ty)),
                    _ => None,
                }
            }
        }
    };
}

types! {
//  variant      oid  name           name in SQL                length category storable, array
    Bool         16   "bool"         "boolean"                     1   Boolean  true, BoolArray 1000;
    Int2         21   "int2"         "smallint"                    2   Number   true, Int2Array 1005;
    Int4         23   "int4"         "integer"                     4   Number   true, Int4Array 1007;
    Int8         20   "int8"         "bigint"                      8   Number   true, Int8Array 1016;
    Numeric      1700 "numeric"      "numeric"                     -1  Number   true, NumericArray 1231;
    Float4       700  "float4"       "real"                        4   Number   true, Float4Array 1021;
    Float8       701  "float8"       "double precision"            8   Number   true, Float8Array 1022;
    Oid          26   "oid"          "oid"                         4   Number   true, OidArray 1028;
    Regclass     2205 "regclass"     "regclass"                    4   Number   false, RegclassArray 2210;
    Regtype      2206 "regtype"      "regtype"                     4   Number   false, RegtypeArray 2211;
    Regproc      24   "regproc"      "regproc"                     4   Number   false, RegprocArray 1008;
    Regnamespace 4089 "regnamespace" "regnamespace"                4   Number   false, RegnamespaceArray 4090;
    Regrole      4096 "regrole"      "regrole"                     4   Number   false, RegroleArray 4097;
    Regprocedure 2202 "regprocedure" "regprocedure"                4   Number   false, RegprocedureArray 2207;
    Regoper      2203 "regoper"      "regoper"                     4   Number   false, RegoperArray 2208;
    Regoperator  2204 "regoperator"  "regoperator"                 4   Number   false, RegoperatorArray 2209;
    Text         25   "text"         "text"                        -1  String   true, TextArray 1009;
    Varchar      1043 "varchar"      "character varying"           -1  String   true, VarcharArray 1015;
    Bpchar       1042 "bpchar"       "character"                   -1  String   true, BpcharArray 1014;
    Name         19   "name"         "name"                        64  String   true, NameArray 1003;
    Char         18   "char"         "\"char\""                    1   Other    true, CharArray 1002;
    Bytea        17   "bytea"        "bytea"                       -1  Other    true, ByteaArray 1001;
    Uuid         2950 "uuid"         "uuid"                        16  Other    true, UuidArray 2951;
    Date         1082 "date"         "date"                        4   DateTime true, DateArray 1182;
    Time         1083 "time"         "time without time zone"      8   DateTime true, TimeArray 1183;
    Timestamp    1114 "timestamp"    "timestamp without time zone" 8   DateTime true, TimestampArray 1115;
    Timestamptz  1184 "timestamptz"  "timestamp with time zone"    8   DateTime true, TimestamptzArray 1185;
    Interval     1186 "interval"     "interval"                    16  Timespan true, IntervalArray 1187;
    Json         114  "json"         "json"                        -1  Other    true, JsonArray 199;
    Jsonb        3802 "jsonb"        "jsonb"                       -1  Other    true, JsonbArray 3807;
    PgLsn        3220 "pg_lsn"       "pg_lsn"                      8   Other    true, PgLsnArray 3221;
    Xid          28   "xid"          "xid"                         4   Other    false, XidArray 1011;
    Xid8         5069 "xid8"         "xid8"                        8   Other    false, Xid8Array 271;
    Inet         869  "inet"         "inet"                        -1  Network  true, InetArray 1041;
    Cidr         650  "cidr"         "cidr"                        -1  Network  true, CidrArray 651;
    PgSnapshot   5038 "pg_snapshot"  "pg_snapshot"                 -1  Other    false, PgSnapshotArray 5039;
    OidVector    30   "oidvector"    "oidvector"                   -1  Other    false, OidVectorArray 1013;
    Int2Vector   22   "int2vector"   "int2vector"                  -1  Other    false, Int2VectorArray 1006;
    Record       2249 "record"       "record"                      -1  Pseudo   false, RecordArray 2287;
    Void         2278 "void"         "void"                        4   Pseudo   false;
    Any          2276 "any"          "\"any\""                     4   Pseudo   false;
    AnyElement   2283 "anyelement"   "anyelement"                  4   Pseudo   false;
    AnyArray     2277 "anyarray"     "anyarray"                    -1  Pseudo   false;
    AnyNonArray  2776 "anynonarray"  "anynonarray"                 4   Pseudo   false;
    AnyEnum      3500 "anyenum"      "anyenum"                     4   Pseudo   false;
    Unknown      705  "unknown"      "unknown"                     -2  Pseudo   false;
}

impl Type {
    pub fn oid(self) -> Oid {
        match self {
            Type::Enum(ty) => ty.id,
            Type::EnumArray(ty) => ty.array_id(),
            _ => Oid(self.facts().oid),
        }
    }

    /// The name in `pg_type`, such as `int4`.
    pub fn name(self) -> &'static str {
        match self {
            Type::Enum(ty) => ty.name(),
            Type::EnumArray(ty) => &ty.names().array_name,
            _ => self.facts().name,
        }
    }

    /// The name that `format_type` gives, such as `integer`.
    pub fn sql_name(self) -> &'static str {
        match self {
            Type::Enum(ty) => ty.sql_name(),
            Type::EnumArray(ty) => &ty.names().array_sql_name,
            _ => self.facts().sql_name,
        }
    }

    /// The enum that this is, or is an array of.
    pub const fn user_type(self) -> Option<UserType> {
        match self {
            Type::Enum(ty) | Type::EnumArray(ty) => Some(ty),
            _ => None,
        }
    }

    /// This type, with `replace` applied to the enum that it is or is an array of.
    pub fn map_user_type(self, replace: impl FnOnce(UserType) -> UserType) -> Type {
        match self {
            Type::Enum(ty) => Type::Enum(replace(ty)),
            Type::EnumArray(ty) => Type::EnumArray(replace(ty)),
            built_in => built_in,
        }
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

    /// The type of the elements, if this is an array.
    pub const fn element(self) -> Option<Type> {
        match self {
            Type::EnumArray(ty) => Some(Type::Enum(ty)),
            _ => self.facts().element,
        }
    }

    /// Whether values have an order and an equality, as keys and groups need.
    pub const fn is_comparable(self) -> bool {
        !matches!(self, Type::Json | Type::JsonArray)
    }

    /// Whether this is an `oid` that is read and written as the name of its object.
    pub const fn is_oid_alias(self) -> bool {
        use Type::*;
        matches!(self, Regclass | Regtype | Regproc | Regnamespace | Regrole)
            || matches!(self, Regprocedure | Regoper | Regoperator)
    }

    /// Whether the text form of a value can be read only with the catalog.
    pub const fn is_looked_up(self) -> bool {
        use Type::*;
        matches!(self, Regclass | Regtype | Regnamespace | Regrole | Enum(_) | EnumArray(_))
    }

    /// The type that a keyword of SQL, such as `integer`, stands for.
    pub fn from_keywords(words: &str) -> Option<Type> {
        Some(match words {
            "int" => Type::Int4,
            "dec" | "decimal" => Type::Numeric,
            "float" => Type::Float8,
            "char" | "nchar" | "national char" | "national character" => Type::Bpchar,
            "char varying" | "nchar varying" | "national character varying" => Type::Varchar,
            _ => return Type::ALL.iter().copied().find(|each| each.sql_name() == words),
        })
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

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Stored {
    BuiltIn(std::borrow::Cow<'static, str>),
    Enum { enumeration: UserType, is_array: bool },
}

impl From<Type> for Stored {
    fn from(ty: Type) -> Stored {
        match ty.user_type() {
            Some(enumeration) => Stored::Enum { enumeration, is_array: ty.element().is_some() },
            None => Stored::BuiltIn(ty.name().into()),
        }
    }
}

impl TryFrom<Stored> for Type {
    type Error = String;

    fn try_from(stored: Stored) -> Result<Type, String> {
        match stored {
            Stored::BuiltIn(name) => Type::from_name(&name).ok_or(format!("unknown type {name}")),
            Stored::Enum { enumeration, is_array: false } => Ok(Type::Enum(enumeration)),
            Stored::Enum { enumeration, is_array: true } => Ok(Type::EnumArray(enumeration)),
        }
    }
}
