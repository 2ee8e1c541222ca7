//! Roles, what they were granted, and how they connect.

use std::sync::Arc;

use wakeline_catalog::{Acl, EVERYONE, Grant, Role, RoleFlag, Securable, denied};
use wakeline_types::{BackendKind, Result, Timestamp};
use wakeline_value::Value::{self, Null};

use super::{Entry, NONE, array, oid, pid, row};
use crate::context::Context;
use crate::dictionary::Dictionary;
use crate::execute::Row;

/// The views that only a superuser may read.
pub const PRIVATE: [&str; 4] =
    ["pg_authid", "pg_shadow", "pg_hba_file_rules", "pg_replication_origin_status"];

const HIDDEN_PASSWORD: &str = "********";

pub fn require_readable(context: &Context, view: &str) -> Result<()> {
    match PRIVATE.contains(&view) && !context.authority().superuser {
        true => Err(denied(format_args!("for view {view}"))),
        false => Ok(()),
    }
}

/// An `aclitem[]`, in its text form.
pub fn acl(context: &Context, acl: &Acl) -> Value {
    let name = |role| match context.role_name(role) {
        _ if role == EVERYONE => String::new(),
        plain if plain.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') => plain,
        odd => format!("\"{}\"", odd.replace('"', "\"\"")),
    };
    let item = |grant: &Grant| {
        let mut text = format!("{}=", name(grant.grantee));
        for (one, letter, _) in grant.privileges.each() {
            text.extend([letter].into_iter().chain(grant.grantable.contains(one).then_some('*')));
        }
        format!("{text}/{}", name(grant.grantor))
    };
    acl.as_ref().map_or(Null, |grants| array(grants.iter().map(item)))
}

fn roles(context: &Context) -> impl Iterator<Item = Arc<Role>> {
    context.catalog(|catalog| catalog.roles()).into_iter()
}

fn valid_until(role: &Role) -> Value {
    role.valid_until.map(Timestamp).into()
}

/// The role's settings, as an array of `name=value`.
fn settings(role: &Role) -> Value {
    let each = role.settings.iter().map(|(name, value)| format!("{name}={value}"));
    if role.settings.is_empty() { Null } else { array(each) }
}

/// The columns from `rolname` to `rolreplication`.
fn attributes(role: &Role) -> Row {
    use RoleFlag::*;
    let flags = [Superuser, Inherit, CreateRole, CreateDb, Login, Replication];
    [row![role.name.as_str()], flags.map(|flag| role.has(flag).into()).into()].concat()
}

#[rustfmt::skip]
pub const ROLES: Entry = (
    "pg_roles",
    "rolname name, rolsuper bool, rolinherit bool, rolcreaterole bool, rolcreatedb bool,
     rolcanlogin bool, rolreplication bool, rolconnlimit int4, rolpassword text,
     rolvaliduntil timestamptz, rolbypassrls bool, rolconfig _text, oid oid",
    |context| Ok(roles(context).map(|role| [attributes(&role), row![
        i64::from(role.connection_limit), HIDDEN_PASSWORD, valid_until(&role),
        role.has(RoleFlag::BypassRls), settings(&role), oid(role.id),
    ]].concat()).collect()),
);

#[rustfmt::skip]
pub const IDENTITIES: Entry = (
    "pg_authid",
    "oid oid, rolname name, rolsuper bool, rolinherit bool, rolcreaterole bool, rolcreatedb bool,
     rolcanlogin bool, rolreplication bool, rolbypassrls bool, rolconnlimit int4, rolpassword text,
     rolvaliduntil timestamptz",
    |context| Ok(roles(context).map(|role| [row![oid(role.id)], attributes(&role), row![
        role.has(RoleFlag::BypassRls), i64::from(role.connection_limit), role.verifier.as_deref(),
        valid_until(&role),
    ]].concat()).collect()),
);

const USER_COLUMNS: &str = "usename name, usesysid oid, usecreatedb bool, usesuper bool,
    userepl bool, usebypassrls bool, passwd text, valuntil timestamptz, useconfig _text";

pub const USERS: Entry = ("pg_user", USER_COLUMNS, |it| users(it, |_| Some(HIDDEN_PASSWORD)));
pub const SHADOW: Entry = ("pg_shadow", USER_COLUMNS, |it| users(it, |r| r.verifier.as_deref()));

#[rustfmt::skip]
fn users(context: &Context, password: fn(&Role) -> Option<&str>) -> Result<Vec<Row>> {
    use RoleFlag::*;
    Ok(roles(context).filter(|role| role.has(Login)).map(|role| row![
        role.name.as_str(), oid(role.id), role.has(CreateDb), role.has(Superuser),
        role.has(Replication), role.has(BypassRls), password(&role), valid_until(&role),
        settings(&role),
    ]).collect())
}

pub const MEMBERS: Entry = (
    "pg_auth_members",
    "oid oid, roleid oid, member oid, grantor oid, admin_option bool, inherit_option bool,
     set_option bool",
    |context| {
        let mut rows = Vec::new();
        for member in roles(context) {
            let all = member.member_of.iter();
            for it in all.filter(|it| context.catalog(|all| all.role(it.role)).is_some()) {
                let role = oid(it.role);
                let member = oid(member.id);
                let grantor = oid(it.grantor);
                rows.push(row![Null, role, member, grantor, it.admin, it.inherit, it.set]);
            }
        }
        Ok(rows)
    },
);

pub const DEFAULT_GRANTS: Entry = (
    "pg_default_acl",
    "oid oid, defaclrole oid, defaclnamespace oid, defaclobjtype char, defaclacl _text",
    |context| {
        let dictionary = Dictionary::of(context)?;
        let id = context.transaction()?.database();
        let database = context.catalog(|catalog| catalog.database(id));
        let rows = database.iter().flat_map(|it| &it.default_grants).map(|it| {
            let schema = it.schema.as_ref().and_then(|name| dictionary.schema_id(name));
            let kind = match it.kind {
                Securable::Table => "r",
                Securable::Sequence => "S",
                Securable::Schema | Securable::Database => "n",
            };
            let grants = acl(context, &Some(it.grants[..].into()));
            row![oid(it.id), oid(it.role), schema.map_or(NONE, oid), kind, grants]
        });
        Ok(rows.collect())
    },
);

const GRANT_COLUMNS: &str = "grantor name, grantee name, table_catalog name, table_schema name,
    table_name name, privilege_type varchar, is_grantable varchar, with_hierarchy varchar";

pub const TABLE_PRIVILEGES: Entry =
    ("information_schema.table_privileges", GRANT_COLUMNS, |it| table_grants(it, true));
pub const ROLE_TABLE_GRANTS: Entry =
    ("information_schema.role_table_grants", GRANT_COLUMNS, |it| table_grants(it, false));

/// The table grants by or to the current user's roles. With `public`, also those to `PUBLIC`.
#[rustfmt::skip]
fn table_grants(context: &Context, public: bool) -> Result<Vec<Row>> {
    let dictionary = Dictionary::of(context)?;
    let authority = context.authority();
    let database = dictionary.database_name();
    let mut rows = Vec::new();
    let yes_or_no = super::standard::yes_or_no;
    for table in dictionary.tables() {
        for grant in table.protection().grants() {
            let open = grant.grantee == EVERYONE;
            if !(open && public || authority.acts_as(grant.grantor) || authority.acts_as(grant.grantee)) {
                continue;
            }
            let grantee = if open { "PUBLIC".to_owned() } else { context.role_name(grant.grantee) };
            let owns = context.authority_of(grant.grantee).acts_as(table.owner);
            let standard = grant.privileges.each().filter(|(.., name)| *name != "MAINTAIN");
            rows.extend(standard.map(|(one, _, name)| row![
                context.role_name(grant.grantor), grantee.as_str(), database.as_deref(),
                table.schema.as_str(), table.name.as_str(), name,
                yes_or_no(owns || grant.grantable.contains(one)), yes_or_no(name == "SELECT"),
            ]));
        }
    }
    Ok(rows)
}

#[rustfmt::skip]
pub const HOST_RULES: Entry = (
    "pg_hba_file_rules",
    "rule_number int4, file_name text, line_number int4, type text, database _text,
     user_name _text, address text, netmask text, auth_method text, options _text, error text",
    |context| {
        let file = wakeline_auth::RulesFile::read(&context.engine.config().current())?;
        let mut number = 0;
        let name = file.path.as_ref().map(|path| path.to_string_lossy().into_owned());
        Ok(file.lines.into_iter().map(|(line, rule)| match rule {
            Ok(rule) => {
                number += 1;
                let (address, mask) = rule.address_and_mask();
                row![
                    number, name.clone(), i64::from(line), rule.kind.as_str(),
                    array(rule.databases.iter().map(|it| it.text.as_str())),
                    array(rule.users.iter().map(|it| it.text.as_str())),
                    address, mask, rule.method_name.as_str(), Null, Null,
                ]
            }
            Err(fault) => row![
                Null, name.clone(), i64::from(line), Null, Null, Null, Null, Null, Null, Null, fault,
            ],
        }).collect())
    },
);

pub const ENCRYPTION: Entry = (
    "pg_stat_ssl",
    "pid int4, ssl bool, version text, cipher text, bits int4, client_dn text,
     client_serial numeric, issuer_dn text",
    |context| {
        let mut all = context.engine.backends().list();
        all.retain(|backend| !matches!(backend.kind, BackendKind::Worker(_)));
        let rows = all.iter().filter(|backend| context.may_see_activity(backend)).map(|backend| {
            let (version, cipher) = backend.activity().tls.unzip();
            let bits = cipher.map(|name| if name.contains("AES_128") { 128_i64 } else { 256 });
            row![pid(backend.pid), cipher.is_some(), version, cipher, bits, Null, Null, Null]
        });
        Ok(rows.collect())
    },
);
