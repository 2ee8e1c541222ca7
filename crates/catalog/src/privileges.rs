//! Privileges, and the lists that say who holds them on an object.

use std::fmt;
use std::ops::{BitAnd, BitOr, Sub};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use wakeline_types::Oid;

/// The grantee that stands for every role, which SQL calls `PUBLIC`.
pub const EVERYONE: Oid = Oid(0);

/// A set of privileges. It is stored and shown as PostgreSQL's letters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", from = "String")]
pub struct Privileges(u16);

/// The letter and the keyword of each bit.
#[rustfmt::skip]
const NAMES: [(char, &str); 12] = [
    ('a', "INSERT"), ('r', "SELECT"), ('w', "UPDATE"), ('d', "DELETE"), ('D', "TRUNCATE"),
    ('x', "REFERENCES"), ('t', "TRIGGER"), ('U', "USAGE"), ('C', "CREATE"), ('T', "TEMPORARY"),
    ('c', "CONNECT"), ('m', "MAINTAIN"),
];

impl Privileges {
    pub const NONE: Self = Self(0);
    pub const INSERT: Self = Self(1);
    pub const SELECT: Self = Self(1 << 1);
    pub const UPDATE: Self = Self(1 << 2);
    pub const DELETE: Self = Self(1 << 3);
    pub const TRUNCATE: Self = Self(1 << 4);
    pub const REFERENCES: Self = Self(1 << 5);
    pub const TRIGGER: Self = Self(1 << 6);
    pub const USAGE: Self = Self(1 << 7);
    pub const CREATE: Self = Self(1 << 8);
    pub const TEMPORARY: Self = Self(1 << 9);
    pub const CONNECT: Self = Self(1 << 10);
    pub const MAINTAIN: Self = Self(1 << 11);

    pub fn named(keyword: &str) -> Option<Privileges> {
        let keyword = if keyword.eq_ignore_ascii_case("temp") { "temporary" } else { keyword };
        NAMES.iter().position(|(_, name)| name.eq_ignore_ascii_case(keyword)).map(|n| Self(1 << n))
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn contains(self, other: Privileges) -> bool {
        (other - self).is_empty()
    }

    /// Iterates over the privileges in the set, each with its letter and its keyword.
    pub fn each(self) -> impl Iterator<Item = (Privileges, char, &'static str)> {
        let all = NAMES.into_iter().enumerate();
        all.map(|(bit, (letter, name))| (Self(1 << bit), letter, name))
            .filter(move |(one, ..)| self.contains(*one))
    }
}

impl BitOr for Privileges {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Privileges {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Privileges {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl From<Privileges> for String {
    fn from(set: Privileges) -> String {
        set.each().map(|(_, letter, _)| letter).collect()
    }
}

impl From<String> for Privileges {
    fn from(letters: String) -> Privileges {
        let held = Privileges(u16::MAX).each().filter(|(_, letter, _)| letters.contains(*letter));
        held.fold(Self::NONE, |set, (one, ..)| set | one)
    }
}

/// The kinds of object on which privileges are granted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Securable {
    Table,
    Sequence,
    Schema,
    Database,
}

impl Securable {
    /// What `ALL` stands for.
    pub fn all(self) -> Privileges {
        use Privileges as P;
        let rows = P::INSERT | P::SELECT | P::UPDATE | P::DELETE | P::TRUNCATE;
        match self {
            Securable::Table => rows | P::REFERENCES | P::TRIGGER | P::MAINTAIN,
            Securable::Sequence => P::SELECT | P::UPDATE | P::USAGE,
            Securable::Schema => P::USAGE | P::CREATE,
            Securable::Database => P::CREATE | P::TEMPORARY | P::CONNECT,
        }
    }
}

impl fmt::Display for Securable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Securable::Table => "table",
            Securable::Sequence => "sequence",
            Securable::Schema => "schema",
            Securable::Database => "database",
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    pub grantee: Oid,
    pub grantor: Oid,
    pub privileges: Privileges,
    /// The privileges that the grantee holds `WITH GRANT OPTION`.
    pub grantable: Privileges,
}

impl Grant {
    pub fn new(grantee: Oid, grantor: Oid, privileges: Privileges) -> Grant {
        Grant { grantee, grantor, privileges, grantable: Privileges::NONE }
    }

    pub fn add_to(self, list: &mut Vec<Grant>) {
        match list.iter_mut().find(|each| each.has_parties_of(&self)) {
            Some(old) => {
                old.privileges = old.privileges | self.privileges;
                old.grantable = old.grantable | self.grantable;
            }
            None if self.privileges.is_empty() => {}
            None => list.push(self),
        }
    }

    pub fn take_from(self, list: &mut Vec<Grant>) {
        for old in list.iter_mut().filter(|each| each.has_parties_of(&self)) {
            old.privileges = old.privileges - self.privileges;
            old.grantable = old.grantable - self.privileges - self.grantable;
        }
        list.retain(|each| !each.privileges.is_empty());
    }

    pub fn involves(&self, role: Oid) -> bool {
        self.grantee == role || self.grantor == role
    }

    fn has_parties_of(&self, other: &Grant) -> bool {
        (self.grantee, self.grantor) == (other.grantee, other.grantor)
    }
}

/// An access control list. It is `None` until the first `GRANT` or `REVOKE`, which means that the
/// default privileges apply.
pub type Acl = Option<Arc<[Grant]>>;

/// Who owns an object, and who may use it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Protection {
    pub kind: Securable,
    pub owner: Oid,
    pub acl: Acl,
}

impl Protection {
    /// Iterates over the grants in the ACL, or over the default grants if there is no ACL. This
    /// does not allocate.
    pub fn grants(&self) -> impl Iterator<Item = Grant> {
        let open = Grant::new(EVERYONE, self.owner, Privileges::TEMPORARY | Privileges::CONNECT);
        let defaults = (self.kind == Securable::Database).then_some(open).into_iter();
        let defaults = defaults.chain([Grant::new(self.owner, self.owner, self.kind.all())]);
        defaults
            .filter(|_| self.acl.is_none())
            .chain(self.acl.iter().flat_map(|l| l.iter().copied()))
    }

    pub fn with_grants(&self, list: Vec<Grant>) -> Protection {
        Protection { acl: Some(list.into()), ..*self }
    }

    /// Transfers the object to `owner`, who replaces the old owner in every grant.
    pub fn given_to(&self, owner: Oid) -> Protection {
        let moved = |role| if role == self.owner { owner } else { role };
        let mut list = Vec::new();
        for old in self.grants() {
            Grant { grantee: moved(old.grantee), grantor: moved(old.grantor), ..old }
                .add_to(&mut list);
        }
        Protection { kind: self.kind, owner, acl: self.acl.as_ref().map(|_| list.into()) }
    }

    /// Removes the grants for which no chain of grant options leads back to the owner.
    pub fn without_orphans(&self) -> Protection {
        let mut sound: Vec<Grant> = Vec::new();
        loop {
            let supported = |grant: Grant| {
                let received = sound.iter().filter(|each| each.grantee == grant.grantor);
                let options = match grant.grantor == self.owner {
                    true => self.kind.all(),
                    false => received.fold(Privileges::NONE, |all, each| all | each.grantable),
                };
                let privileges = grant.privileges & options;
                let grantable = grant.grantable & options;
                (!privileges.is_empty()).then_some(Grant { privileges, grantable, ..grant })
            };
            let next: Vec<_> = self.grants().filter_map(supported).collect();
            if next == sound {
                return self.with_grants(sound);
            }
            sound = next;
        }
    }
}

/// The grants that `ALTER DEFAULT PRIVILEGES` has set for one role's future objects of one kind.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DefaultGrants {
    pub id: Oid,
    pub role: Oid,
    /// If a schema is given, the grants add to the defaults. Otherwise they replace the defaults.
    pub schema: Option<String>,
    pub kind: Securable,
    pub grants: Vec<Grant>,
}
