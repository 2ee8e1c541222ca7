//! Lowering `ALTER` of tables and the other objects of a schema.

use squawk_syntax::SyntaxKind::{self, *};
use squawk_syntax::SyntaxNode;
use wakeline_catalog::{Identity, ReplicaIdentity};
use wakeline_types::Result;

use super::composite::collation;
use super::objects::{option_list, sequence_option, sequence_options};
use super::parts::{
    Parts, identifier, location, name, object_name, only, open, refuse, unqualified_name, words,
};
use super::roles::role_name;
use super::tables::{column, constraint, deferral, identity};
use super::types::type_name;
use super::{expr, misplaced};
use crate::ast::{
    AlterAction, ColumnChange, Definition, LabelChange, Name, ObjectChange, ObjectKind,
    OptionChange, SequenceOptions,
};

pub fn lower(node: &SyntaxNode, kind: ObjectKind) -> Result<Definition> {
    #[rustfmt::skip]
    let noise = [
        ALTER_KW, TABLE_KW, VIEW_KW, INDEX_KW, SEQUENCE_KW, TYPE_KW, DOMAIN_KW, SCHEMA_KW,
        DATABASE_KW,
    ];
    open(node, &noise, |parts| {
        let if_exists = parts.flag(IF_EXISTS);
        if let Some(all) = parts.take(ALL_IN_TABLESPACE) {
            return Err(refuse(&all.into()));
        }
        let name = object_name(&parts.next()?)?;
        // A table's change of owner may come among other actions.
        let is_of_any_object =
            |it| is_object_change(it) && (it, kind) != (OWNER_TO, ObjectKind::Table);
        if let Some(change) = parts.take_if(is_of_any_object) {
            if parts.take_if(|_| true).is_some() {
                return Err(misplaced(&change));
            }
            return Ok(Definition::Alter {
                kind,
                name,
                if_exists,
                change: object_change(&change)?,
            });
        }
        Ok(match kind {
            ObjectKind::Table => match parts.rest(table_action)? {
                actions if actions.is_empty() => return Err(misplaced(node)),
                actions => Definition::AlterTable { table: name, if_exists, actions },
            },
            ObjectKind::Sequence => {
                Definition::AlterSequence { name, if_exists, options: sequence_options(parts)? }
            }
            ObjectKind::Index => {
                let change = option_change(&parts.next()?)?;
                Definition::IndexOptions { index: name, if_exists, change }
            }
            ObjectKind::Type => {
                Definition::AlterEnum { name, change: label_change(&parts.next()?)? }
            }
            ObjectKind::Domain => {
                Definition::AlterDomain { name, action: domain_action(&parts.next()?)?.into() }
            }
            _ => return Err(parts.lacking()),
        })
    })
}

pub(super) fn is_object_change(kind: SyntaxKind) -> bool {
    matches!(kind, OWNER_TO | SET_SCHEMA | RENAME_COLUMN | TABLE_RENAME_TO | VIEW_RENAME_TO)
        || matches!(kind, INDEX_RENAME_TO | SEQUENCE_RENAME_TO | TYPE_RENAME_TO | DOMAIN_RENAME_TO)
        || matches!(kind, SCHEMA_RENAME_TO | DATABASE_RENAME_TO)
}

fn object_change(node: &SyntaxNode) -> Result<ObjectChange> {
    open(node, &[OWNER_KW, TO_KW, SET_KW, SCHEMA_KW, RENAME_KW, COLUMN_KW], |parts| {
        let first = parts.next()?;
        Ok(match node.kind() {
            OWNER_TO => ObjectChange::Owner(role_name(&first)?),
            SET_SCHEMA => ObjectChange::SetSchema(identifier(&first)?),
            RENAME_COLUMN => ObjectChange::RenameColumn {
                column: name(&first)?,
                to: identifier(&parts.next()?)?,
            },
            _ => ObjectChange::Rename(unqualified_name(&first)?),
        })
    })
}

fn option_change(node: &SyntaxNode) -> Result<OptionChange> {
    match node.kind() {
        SET_OPTIONS => only(node, &[SET_KW], option_list).map(OptionChange::Set),
        RESET_OPTIONS => only(node, &[RESET_KW], option_list).map(OptionChange::Reset),
        _ => Err(refuse(&node.clone().into())),
    }
}

fn table_action(node: &SyntaxNode) -> Result<AlterAction> {
    match (node.kind(), words(node).rsplit(' ').next()) {
        (SET_OPTIONS | RESET_OPTIONS, _) => return option_change(node).map(AlterAction::Options),
        (ENABLE_TRIGGER | DISABLE_TRIGGER, Some("all")) => {
            return Ok(AlterAction::EnableTriggers(node.kind() == ENABLE_TRIGGER));
        }
        // There are no triggers of users, and rows are always in the order of their primary key.
        (ENABLE_TRIGGER | DISABLE_TRIGGER, Some("user"))
        | (CLUSTER_ON | SET_WITHOUT_CLUSTER | SET_WITHOUT_OIDS, _) => {
            return Ok(AlterAction::Tuning(None));
        }
        _ => {}
    }
    #[rustfmt::skip]
    let noise = [
        ADD_KW, ALTER_KW, DROP_KW, RENAME_KW, TO_KW, COLUMN_KW, RESTRICT, CONSTRAINT_KW,
        VALIDATE_KW, OWNER_KW, REPLICA_KW, IDENTITY_KW,
    ];
    open(node, &noise, |parts| {
        let if_exists = parts.flag(IF_EXISTS);
        let cascade = parts.flag(CASCADE);
        let next_name = |parts: &mut Parts| unqualified_name(&parts.next()?);
        Ok(match node.kind() {
            ADD_COLUMN => {
                let if_not_exists = parts.flag(IF_NOT_EXISTS);
                let (column, constraints) = column(parts)?;
                AlterAction::AddColumn { column, constraints, if_not_exists }
            }
            DROP_COLUMN => {
                AlterAction::DropColumn { column: name(&parts.next()?)?, if_exists, cascade }
            }
            ALTER_COLUMN => column_action(name(&parts.next()?)?, &parts.next()?)?,
            OWNER_TO => AlterAction::Owner(role_name(&parts.next()?)?),
            ADD_CONSTRAINT => AlterAction::AddConstraint(constraint(&parts.next()?, None)?),
            DROP_CONSTRAINT => {
                AlterAction::DropConstraint { name: next_name(parts)?, if_exists, cascade }
            }
            RENAME_CONSTRAINT => {
                AlterAction::RenameConstraint { name: next_name(parts)?, to: next_name(parts)? }
            }
            VALIDATE_CONSTRAINT => AlterAction::ValidateConstraint(next_name(parts)?),
            ALTER_CONSTRAINT => AlterAction::SetDeferral {
                constraint: next_name(parts)?,
                deferral: deferral(parts, node)?,
            },
            REPLICA_IDENTITY => {
                let identity = parts.next()?;
                AlterAction::ReplicaIdentity(match identity.kind() {
                    REPLICA_IDENTITY_DEFAULT => ReplicaIdentity::Default,
                    REPLICA_IDENTITY_FULL => ReplicaIdentity::Full,
                    REPLICA_IDENTITY_NOTHING => ReplicaIdentity::Nothing,
                    _ => return unqualified_name(&identity).map(AlterAction::ReplicaIdentityIndex),
                })
            }
            _ => return Err(refuse(&node.clone().into())),
        })
    })
}

fn column_action(column: Name, option: &SyntaxNode) -> Result<AlterAction> {
    let if_exists = option.children().any(|child| child.kind() == IF_EXISTS);
    let change = match option.kind() {
        SET_DEFAULT => {
            ColumnChange::Default(Some(only(option, &[SET_KW, DEFAULT_KW], expr::lower)?))
        }
        DROP_DEFAULT => ColumnChange::Default(None),
        SET_NOT_NULL | DROP_NOT_NULL => ColumnChange::NotNull(option.kind() == SET_NOT_NULL),
        SET_TYPE => open(option, &[SET_KW, DATA_KW, TYPE_KW], |parts| {
            Ok(ColumnChange::Type {
                ty: type_name(&parts.next()?)?,
                collation: parts
                    .optional(COLLATE, |it| only(it, &[COLLATE_KW], collation))?
                    .flatten(),
                using: parts.optional(USING_EXPR, |it| only(it, &[USING_KW], expr::lower))?,
            })
        })?,
        ADD_GENERATED => {
            let (kind, options) =
                open(option, &[ADD_KW, GENERATED_KW, AS_KW, IDENTITY_KW], identity)?;
            ColumnChange::AddIdentity(kind, options)
        }
        SET_GENERATED | SET_GENERATED_OPTIONS | SET_SEQUENCE_OPTION | RESTART => {
            identity_change(option)?
        }
        DROP_IDENTITY => ColumnChange::DropIdentity { if_exists },
        SET_EXPRESSION => {
            ColumnChange::SetExpression(only(option, &[SET_KW, EXPRESSION_KW, AS_KW], expr::lower)?)
        }
        DROP_EXPRESSION => ColumnChange::DropExpression { if_exists },
        SET_STATISTICS | SET_STORAGE | SET_COMPRESSION | SET_OPTIONS | RESET_OPTIONS => {
            return Ok(AlterAction::Tuning(Some(column)));
        }
        _ => return Err(refuse(&option.clone().into())),
    };
    Ok(AlterAction::Column(column, change))
}

fn identity_change(node: &SyntaxNode) -> Result<ColumnChange> {
    let mut kind = None;
    let mut options = SequenceOptions::default();
    for part in node.descendants() {
        match part.kind() {
            GENERATED_ALWAYS => kind = Some(Identity::Always),
            GENERATED_BY_DEFAULT => kind = Some(Identity::ByDefault),
            RESTART => sequence_option(&part, &mut options)?,
            SET_SEQUENCE_OPTION => only(&part, &[SET_KW], |it| sequence_option(it, &mut options))?,
            _ => {}
        }
    }
    Ok(ColumnChange::SetIdentity(kind, options))
}

fn domain_action(node: &SyntaxNode) -> Result<AlterAction> {
    let value = Name { text: "value".into(), at: location(node) };
    match node.kind() {
        SET_DEFAULT | DROP_DEFAULT | SET_NOT_NULL | DROP_NOT_NULL => column_action(value, node),
        ADD_CONSTRAINT => {
            only(node, &[ADD_KW], |it| constraint(it, Some(&value))).map(AlterAction::AddConstraint)
        }
        _ => table_action(node),
    }
}

fn label_change(node: &SyntaxNode) -> Result<LabelChange> {
    open(node, &[ADD_KW, RENAME_KW, VALUE_KW, TO_KW], |parts| match node.kind() {
        ADD_VALUE => {
            let if_not_exists = parts.flag(IF_NOT_EXISTS);
            let label = expr::string(&parts.next()?)?;
            let neighbour = parts.take_if(|_| true).map(|position| {
                let neighbour = only(&position, &[BEFORE_KW, AFTER_KW], expr::string)?;
                Ok((neighbour, position.kind() == AFTER_VALUE))
            });
            Ok(LabelChange::Add { label, if_not_exists, neighbour: neighbour.transpose()? })
        }
        RENAME_VALUE => Ok(LabelChange::Rename {
            from: expr::string(&parts.next()?)?,
            to: expr::string(&parts.next()?)?,
        }),
        _ => Err(refuse(&node.clone().into())),
    })
}
