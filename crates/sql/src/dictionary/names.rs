//! Converting between ids and names, for `regclass`, `regnamespace`, `regrole` and `regtype`.

use wakeline_types::{Error, Oid, Result, SqlState};
use wakeline_value::{Type, Value, quote_identifier, split_name};

use super::{Dictionary, Relation, undefined_object};

impl Dictionary<'_> {
    /// The relation's quoted name, qualified by its schema only if the search path would not find
    /// it.
    pub fn display_name(&self, relation: &Relation) -> String {
        match self.is_visible(relation) {
            true => quote_identifier(relation.name()).to_string(),
            false => relation.qualified_name(),
        }
    }

    /// The value of type `alias` for an id. It prints as a number if nothing has that id.
    pub fn named(&self, alias: Type, id: Oid) -> Value {
        let quoted = |name: String| quote_identifier(&name).to_string();
        let name = match alias {
            Type::Regclass => self.relation(id).map(|relation| self.display_name(&relation)),
            Type::Regnamespace => {
                self.schemas().into_iter().find(|each| each.0 == id).map(|each| quoted(each.1))
            }
            Type::Regrole => self.role_name(id).map(quoted),
            Type::Regtype => self.type_name(id, None),
            _ => None,
        };
        name.map_or_else(|| Value::named(alias, id), |name| Value::Named(id, name.into()))
    }

    /// Reads the text form of type `alias`: a name, or an id in digits.
    pub fn look_up(&self, alias: Type, text: &str) -> Result<Value> {
        let id = match alias {
            _ if text == "-" => Oid(0),
            _ if text.starts_with(|first: char| first.is_ascii_digit()) => {
                Oid(Value::parse(Type::Oid, text, &self.context.style)?.as_int()? as u32)
            }
            Type::Regclass => self.existing_relation(text)?.id(),
            Type::Regnamespace => {
                let name = single_name(text)?;
                self.schema_id(&name).ok_or_else(|| wakeline_engine::undefined_schema(&name))?
            }
            Type::Regrole => {
                let name = single_name(text)?;
                let role = self.roles().into_iter().find(|role| role.name == name);
                role.ok_or_else(|| undefined_object("role", &name))?.id
            }
            Type::Regtype => self.type_id(text)?,
            _ => return Value::parse(alias, text, &self.context.style),
        };
        Ok(self.named(alias, id))
    }

    pub fn existing_relation(&self, text: &str) -> Result<Relation> {
        let path = split_name(text).ok_or_else(invalid_name)?;
        let found = match &path[..] {
            [name] => self.relation_named(None, name),
            [schema, name] => self.relation_named(Some(schema), name),
            [database, schema, name] if self.database_name().as_ref() == Some(database) => {
                self.relation_named(Some(schema), name)
            }
            _ => return Err(Error::unsupported("a name in another database")),
        };
        found.ok_or_else(|| {
            let message = format!("relation \"{}\" does not exist", path.join("."));
            Error::new(SqlState::UNDEFINED_TABLE, message)
        })
    }
}

fn invalid_name() -> Error {
    Error::new(SqlState::INVALID_NAME, "invalid name syntax")
}

fn single_name(text: &str) -> Result<String> {
    let path = split_name(text).filter(|path| path.len() == 1);
    path.and_then(|mut path| path.pop()).ok_or_else(invalid_name)
}
