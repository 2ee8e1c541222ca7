//! The names and ids of PostgreSQL's type input functions. Drivers use them to tell arrays from
//! other types.

use wakeline_types::Oid;

use crate::Type;

const ENUM_INPUT: (u32, &str) = (3506, "enum_in");

impl Type {
    /// `pg_type.typinput` of every domain.
    pub const DOMAIN_INPUT: (Oid, &str) = (Oid(2597), "domain_in");

    /// `pg_type.typinput`.
    pub fn input_function(self) -> (Oid, &'static str) {
        let (id, name) = match self {
            Type::Bool => (1242, "boolin"),
            Type::Int2 => (38, "int2in"),
            Type::Int2Vector => (40, "int2vectorin"),
            Type::Int4 => (42, "int4in"),
            Type::Int8 => (460, "int8in"),
            Type::Numeric => (1701, "numeric_in"),
            Type::Float4 => (200, "float4in"),
            Type::Float8 => (214, "float8in"),
            Type::Oid => (1798, "oidin"),
            Type::Regclass => (2218, "regclassin"),
            Type::Regtype => (2220, "regtypein"),
            Type::Regproc => (44, "regprocin"),
            Type::Regnamespace => (4084, "regnamespacein"),
            Type::Regrole => (4098, "regrolein"),
            Type::Text => (46, "textin"),
            Type::Varchar => (1046, "varcharin"),
            Type::Bpchar => (1044, "bpcharin"),
            Type::Name => (34, "namein"),
            Type::Char => (1245, "charin"),
            Type::Bytea => (1244, "byteain"),
            Type::Uuid => (2952, "uuid_in"),
            Type::Date => (1084, "date_in"),
            Type::Time => (1143, "time_in"),
            Type::Timestamp => (1312, "timestamp_in"),
            Type::Timestamptz => (1150, "timestamptz_in"),
            Type::Interval => (1160, "interval_in"),
            Type::Json => (321, "json_in"),
            Type::Jsonb => (3806, "jsonb_in"),
            Type::PgLsn => (3229, "pg_lsn_in"),
            Type::Xid => (50, "xidin"),
            Type::Xid8 => (5070, "xid8in"),
            Type::Inet => (910, "inet_in"),
            Type::Cidr => (1267, "cidr_in"),
            Type::OidVector => (54, "oidvectorin"),
            Type::PgSnapshot => (5055, "pg_snapshot_in"),
            Type::Regprocedure => (2212, "regprocedurein"),
            Type::Regoper => (2214, "regoperin"),
            Type::Regoperator => (2216, "regoperatorin"),
            Type::AnyEnum => (3504, "anyenum_in"),
            Type::Enum(_) => ENUM_INPUT,
            Type::Record => (2290, "record_in"),
            Type::Void => (2298, "void_in"),
            Type::Any => (2294, "any_in"),
            Type::AnyElement => (2312, "anyelement_in"),
            Type::AnyArray => (2296, "anyarray_in"),
            Type::AnyNonArray => (2777, "anynonarray_in"),
            Type::Unknown => (109, "unknownin"),
            _ => (750, "array_in"),
        };
        (Oid(id), name)
    }
}

pub(crate) fn find(wanted: impl Fn(Oid, &str) -> bool) -> Option<(Oid, &'static str)> {
    let built_in = Type::ALL.iter().map(|ty| ty.input_function());
    built_in
        .chain([(Oid(ENUM_INPUT.0), ENUM_INPUT.1), Type::DOMAIN_INPUT])
        .find(|(id, name)| wanted(*id, name))
}
