//! The identity and the names of a type that a user has defined.

use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::sync::{LazyLock, PoisonError, RwLock};

use serde::{Deserialize, Serialize};
use wakeline_types::Oid;

use crate::quote_identifier;

/// The most distinct names that a process remembers. Further types work, and print as `UNNAMED`.
const NAMES_MAX: usize = 1 << 20;
const UNNAMED: &str = "user-defined";

/// A reference to an enum or a domain. Two are equal if their ids are, whatever their names.
///
/// The names are interned, so that [`Type`](crate::Type) stays `Copy` and can print itself with no
/// catalog at hand. A name that is used again, as in a test suite, takes no more memory.
#[derive(Clone, Copy, Debug, Eq, Serialize, Deserialize)]
#[serde(from = "Stored", into = "Stored")]
pub struct UserType {
    pub id: Oid,
    names: u32,
}

pub(crate) struct Names {
    pub schema: String,
    pub name: String,
    pub array_name: String,
    /// The name as SQL spells it, with its schema unless that is `public`.
    pub sql_name: String,
    pub array_sql_name: String,
}

struct Interned {
    names: Vec<&'static Names>,
    by_name: HashMap<(&'static str, &'static str), u32>,
}

static INTERNED: LazyLock<RwLock<Interned>> = LazyLock::new(|| {
    RwLock::new(Interned { names: vec![Names::leak("public", UNNAMED)], by_name: HashMap::new() })
});

impl Names {
    fn leak(schema: &str, name: &str) -> &'static Names {
        let sql_name = match schema {
            "public" => quote_identifier(name).to_string(),
            _ => format!("{}.{}", quote_identifier(schema), quote_identifier(name)),
        };
        Box::leak(Box::new(Names {
            schema: schema.to_owned(),
            name: name.to_owned(),
            array_name: crate::truncate_name(&format!("_{name}")).to_owned(),
            array_sql_name: format!("{sql_name}[]"),
            sql_name,
        }))
    }
}

impl UserType {
    pub fn new(id: Oid, schema: &str, name: &str) -> UserType {
        let Interned { names, by_name } =
            &mut *INTERNED.write().unwrap_or_else(PoisonError::into_inner);
        let lookup: &HashMap<(&str, &str), u32> = by_name;
        let known = lookup.get(&(schema, name)).copied();
        let number = known.unwrap_or_else(|| {
            if names.len() == NAMES_MAX {
                return 0;
            }
            let new = Names::leak(schema, name);
            by_name.insert((&new.schema, &new.name), names.len() as u32);
            names.push(new);
            names.len() as u32 - 1
        });
        UserType { id, names: number }
    }

    /// The id of the type's array type, which is always the next one.
    pub fn array_id(self) -> Oid {
        Oid(self.id.0 + 1)
    }

    pub fn schema(self) -> &'static str {
        &self.names().schema
    }

    pub fn name(self) -> &'static str {
        &self.names().name
    }

    /// The name as SQL spells it, with its schema unless that is `public`.
    pub fn sql_name(self) -> &'static str {
        &self.names().sql_name
    }

    pub(crate) fn names(self) -> &'static Names {
        INTERNED.read().unwrap_or_else(PoisonError::into_inner).names[self.names as usize]
    }
}

impl PartialEq for UserType {
    fn eq(&self, other: &UserType) -> bool {
        self.id == other.id
    }
}

impl Hash for UserType {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id.hash(state);
    }
}

#[derive(Serialize, Deserialize)]
struct Stored {
    id: Oid,
    schema: String,
    name: String,
}

impl From<Stored> for UserType {
    fn from(stored: Stored) -> UserType {
        UserType::new(stored.id, &stored.schema, &stored.name)
    }
}

impl From<UserType> for Stored {
    fn from(ty: UserType) -> Stored {
        Stored { id: ty.id, schema: ty.schema().to_owned(), name: ty.name().to_owned() }
    }
}
