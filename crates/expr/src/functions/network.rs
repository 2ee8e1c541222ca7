//! Functions of `inet` and `cidr`.

use wakeline_types::Result;
use wakeline_value::{Network, Type, Value};

use super::{Section, invalid_parameter, ok};

#[rustfmt::skip]
pub(super) const NETWORKS: Section = &[
    ("host(inet) -> text", |v, _| ok(Network::from(v[0].as_network()?.address).to_string())),
    ("masklen(inet) -> int4", |v, _| ok(i64::from(v[0].as_network()?.prefix_bits))),
    ("family(inet) -> int4",
     |v, _| ok(if v[0].as_network()?.address.is_ipv4() { 4_i64 } else { 6 })),
    ("network(inet) -> cidr", |v, _| ok(Network { is_cidr: true, ..v[0].as_network()?.masked() })),
    ("broadcast(inet) -> inet", |v, _| ok(v[0].as_network()?.broadcast())),
    ("netmask(inet) -> inet", |v, _| ok(v[0].as_network()?.netmask())),
    ("hostmask(inet) -> inet", |v, _| ok(v[0].as_network()?.hostmask())),
    ("inet_same_family(inet, inet) -> bool", |v, _| test(v, |a, b| a.width() == b.width())),
    ("set_masklen(inet, int4) -> inet; set_masklen(cidr, int4) -> cidr", |v, call| {
        let network = v[0].as_network()?;
        let prefix_bits = match v[1].as_int()? {
            -1 => network.width(),
            bits if (0..=network.width().into()).contains(&bits) => bits as u8,
            bits => return Err(invalid_parameter(format!("invalid mask length: {bits}"))),
        };
        let changed = Network { prefix_bits, ..network };
        ok(if call.signature.result == Type::Cidr { changed.masked() } else { changed })
    }),
    (">>=(inet, inet) -> bool", |v, _| test(v, Network::contains)),
    ("<<=(inet, inet) -> bool", |v, _| test(v, |a, b| b.contains(a))),
    (">>(inet, inet) -> bool", |v, _| test(v, |a, b| a.contains(b) && !b.contains(a))),
    ("<<(inet, inet) -> bool", |v, _| test(v, |a, b| b.contains(a) && !a.contains(b))),
    ("&&(inet, inet) -> bool", |v, _| test(v, |a, b| a.contains(b) || b.contains(a))),
];

fn test(v: &[Value], holds: fn(Network, Network) -> bool) -> Result<Value> {
    ok(holds(v[0].as_network()?, v[1].as_network()?))
}
