//! The extensions that can be created, and the functions of theirs that need random bytes. The pure
//! ones are in `wakeline-expr`.

use wakeline_catalog::Handle;
use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::Value;

use super::uuids::{random_bytes, uuid};
use super::{Section, ok};
use crate::ast::QualifiedName;
use crate::context::Context;
use crate::dictionary::{INFORMATION_SCHEMA, PG_CATALOG};

pub struct KnownExtension {
    pub name: &'static str,
    pub version: &'static str,
    pub description: &'static str,
    functions: &'static [&'static str],
}

/// The versions and the descriptions are PostgreSQL's, since dumps carry them.
pub const EXTENSIONS: &[KnownExtension] = &[
    KnownExtension {
        name: "pgcrypto",
        version: "1.4",
        description: "cryptographic functions",
        functions: &["crypt", "digest", "gen_random_bytes", "gen_salt", "hmac"],
    },
    KnownExtension {
        name: "uuid-ossp",
        version: "1.1",
        description: "generate universally unique identifiers (UUIDs)",
        functions: &[
            "uuid_generate_v1",
            "uuid_generate_v1mc",
            "uuid_generate_v3",
            "uuid_generate_v4",
            "uuid_generate_v5",
            "uuid_nil",
            "uuid_ns_dns",
            "uuid_ns_oid",
            "uuid_ns_url",
            "uuid_ns_x500",
        ],
    },
];

/// `pgcrypto` has a function of this name, as `pg_catalog` does.
const IN_PGCRYPTO_TOO: &str = "gen_random_uuid";

const RANDOM_BYTES_MAX: i64 = 1024;

#[rustfmt::skip]
pub(super) const RANDOM: Section = &[
    ("uuid_generate_v4() -> uuid, volatile", |_, _| uuid(4, &[])),
    ("uuid_generate_v1() -> uuid, volatile; uuid_generate_v1mc() -> uuid, volatile", |_, _| time_based_uuid()),
    ("gen_random_bytes(int4) -> bytea, volatile", |_, v| match v[0].as_int()? {
        count @ 1..=RANDOM_BYTES_MAX => {
            let mut bytes = vec![0; count as usize];
            random_bytes(&mut bytes).map(|()| bytes.into())
        }
        _ => Err(Error::new(SqlState::EXTERNAL_ROUTINE_INVOCATION_EXCEPTION, "Length not in range")),
    }),
    ("gen_salt(text, cost int4 = 6) -> text, volatile", |_, v| {
        let mut salt = [0; 16];
        random_bytes(&mut salt)?;
        ok(wakeline_expr::password_salt(v[0].as_text()?, v[1].as_int()?, salt)?)
    }),
];

/// A UUID of version 1. Its node is random, and so is marked as a multicast address.
fn time_based_uuid() -> Result<Value> {
    /// The tenths of a microsecond from the start of the Gregorian calendar to 1970.
    const GREGORIAN_OFFSET: i64 = 0x01b2_1dd2_1381_4000;
    let ticks =
        (wakeline_types::Timestamp::now().unix_micros() * 10 + GREGORIAN_OFFSET).to_be_bytes();
    let Value::Uuid(mut bytes) = uuid(1, &[&ticks[4..], &ticks[2..4], &ticks[..2]].concat())?
    else {
        return Ok(Value::Null);
    };
    bytes[10] |= 1;
    Ok(Value::Uuid(bytes))
}

/// What makes a function callable.
#[derive(Clone, Copy)]
pub enum Provider {
    BuiltIn,
    Extension(Oid),
}

impl Provider {
    pub fn extension(self) -> Option<Oid> {
        if let Provider::Extension(id) = self { Some(id) } else { None }
    }
}

/// Returns `None` if no function of that name can be in the schemas that `function` may mean.
pub fn provider_of(context: &Context, function: &QualifiedName) -> Result<Option<Provider>> {
    let name = function.name.as_str();
    let owner = EXTENSIONS.iter().find(|it| it.functions.contains(&name));
    let database = context.connection.database().unwrap_or_default();
    let owner = match (function.schema.as_deref(), owner) {
        (None | Some(PG_CATALOG), None) => return Ok(Some(Provider::BuiltIn)),
        (Some(INFORMATION_SCHEMA), _) if name.starts_with("_pg_") => {
            return Ok(Some(Provider::BuiltIn));
        }
        (Some(INFORMATION_SCHEMA), _) => return Ok(None),
        (Some(schema), _)
            if schema != PG_CATALOG && !context.catalog(|it| it.has_schema(database, schema)) =>
        {
            return Err(wakeline_engine::undefined_schema(schema));
        }
        (_, Some(owner)) => owner.name,
        (_, None) if name == IN_PGCRYPTO_TOO => "pgcrypto",
        (_, None) => return Ok(None),
    };
    let found =
        context.catalog(|it| it.find(Handle::Extension { database, name: owner.to_owned() }));
    let schemas = context.schemas_for(function);
    let visible = found.filter(|it| schemas.iter().any(|schema| it.schema() == Some(schema)));
    Ok(visible.map(|extension| Provider::Extension(extension.id())))
}
