//! The pure functions of the extensions `pgcrypto` and `uuid-ossp`.

use hmac::{Hmac, KeyInit, Mac};
use md5::Md5;
use sha1::Sha1;
use sha2::{Digest, Sha224, Sha256, Sha384, Sha512};
use wakeline_types::{Error, Result, SqlState};
use wakeline_value::Value;

use super::{Section, ok};

/// The costs of a password hash that are computed. Each step doubles a time that cannot be cancelled,
/// and the last takes some seconds.
const COSTS: std::ops::RangeInclusive<i64> = 4..=16;
const BCRYPT_PASSWORD_BYTES_MAX: usize = 72;

#[rustfmt::skip]
pub(super) const CRYPTO: Section = &[
    ("digest(text, text) -> bytea; digest(bytea, text) -> bytea", |v, _| hash(&v[1], None, bytes(&v[0])?)),
    ("hmac(text, text, text) -> bytea; hmac(bytea, bytea, text) -> bytea",
     |v, _| hash(&v[2], Some(bytes(&v[1])?), bytes(&v[0])?)),
    ("crypt(text, text) -> text", |v, _| ok(crypt(bytes(&v[0])?, v[1].as_text()?)?)),

    ("uuid_nil() -> uuid", |_, _| Ok(Value::Uuid([0; 16]))),
    ("uuid_ns_dns() -> uuid", |_, _| namespace(0)),
    ("uuid_ns_url() -> uuid", |_, _| namespace(1)),
    ("uuid_ns_oid() -> uuid", |_, _| namespace(2)),
    ("uuid_ns_x500() -> uuid", |_, _| namespace(4)),
    ("uuid_generate_v3(uuid, text) -> uuid", |v, _| named_uuid::<Md5>(3, v)),
    ("uuid_generate_v5(uuid, text) -> uuid", |v, _| named_uuid::<Sha1>(5, v)),
];

fn bytes(value: &Value) -> Result<&[u8]> {
    match value {
        Value::Text(text) => Ok(text.as_bytes()),
        Value::Uuid(uuid) => Ok(uuid),
        other => other.as_bytea(),
    }
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(SqlState::INVALID_PARAMETER_VALUE, message)
}

/// The digest of `data`, or with a `key`, its HMAC.
fn hash(algorithm: &Value, key: Option<&[u8]>, data: &[u8]) -> Result<Value> {
    macro_rules! with {
        ($digest:ty) => {
            match key {
                None => <$digest>::digest(data).to_vec(),
                Some(key) => {
                    let mac =
                        Hmac::<$digest>::new_from_slice(key).expect("a key may have any length");
                    mac.chain_update(data).finalize().into_bytes().to_vec()
                }
            }
        };
    }
    let name = algorithm.as_text()?;
    ok(match name.to_ascii_lowercase().as_str() {
        "md5" => with!(Md5),
        "sha1" => with!(Sha1),
        "sha224" => with!(Sha224),
        "sha256" => with!(Sha256),
        "sha384" => with!(Sha384),
        "sha512" => with!(Sha512),
        _ => return Err(invalid(format!("Cannot use \"{name}\": No such hash algorithm"))),
    })
}

fn only_blowfish() -> Error {
    Error::unsupported("a password hash other than Blowfish").hint("Use gen_salt('bf').")
}

fn checked_cost(cost: i64) -> Result<u32> {
    let message =
        || format!("the cost of a hash must be from {} to {}", COSTS.start(), COSTS.end());
    COSTS.contains(&cost).then_some(cost as u32).ok_or_else(|| invalid(message()))
}

/// `gen_salt`: the start of a hash, which holds its cost and the bytes of `salt`.
pub fn password_salt(algorithm: &str, cost: i64, salt: [u8; 16]) -> Result<String> {
    use base64::Engine;
    if !algorithm.eq_ignore_ascii_case("bf") {
        return Err(only_blowfish());
    }
    Ok(format!("$2a${:02}${}", checked_cost(cost)?, bcrypt::BASE_64.encode(salt)))
}

/// Hashes `password` with the cost and the salt that `setting`, a salt or a whole hash, begins with.
fn crypt(password: &[u8], setting: &str) -> Result<String> {
    use base64::Engine;
    let (cost, rest) =
        setting.strip_prefix("$2a$").and_then(|it| it.split_once('$')).ok_or_else(only_blowfish)?;
    let salt = rest.get(..22).and_then(|text| bcrypt::BASE_64.decode(text).ok()?.try_into().ok());
    let (cost, salt) = cost.parse().ok().zip(salt).ok_or_else(|| invalid("invalid salt"))?;
    let password = &password[..password.len().min(BCRYPT_PASSWORD_BYTES_MAX)];
    let hashed = bcrypt::hash_with_salt(password, checked_cost(cost)?, salt);
    Ok(hashed
        .map_err(|cause| invalid(cause.to_string()))?
        .format_for_version(bcrypt::Version::TwoA))
}

/// The namespaces of RFC 9562 differ in one digit.
fn namespace(digit: u128) -> Result<Value> {
    Ok(Value::Uuid((0x6ba7b810_9dad_11d1_80b4_00c04fd430c8 | digit << 96).to_be_bytes()))
}

fn named_uuid<D: Digest>(version: u8, v: &[Value]) -> Result<Value> {
    let digest = D::new().chain_update(bytes(&v[0])?).chain_update(bytes(&v[1])?).finalize();
    let mut uuid: [u8; 16] = std::array::from_fn(|place| digest[place]);
    uuid[6] = version << 4 | uuid[6] & 0x0f;
    uuid[8] = 0x80 | uuid[8] & 0x3f;
    Ok(Value::Uuid(uuid))
}
