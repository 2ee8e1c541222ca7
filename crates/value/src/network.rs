//! `inet` and `cidr`: an address, and the length of its network's prefix.

use std::cmp::Ordering;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use wakeline_types::{Error, Result, SqlState};

use crate::Type;

/// The numbers of the address families in the binary form.
const FAMILY_V4: u8 = 2;
const FAMILY_V6: u8 = 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Network {
    pub address: IpAddr,
    pub prefix_bits: u8,
    /// A `cidr` has no bit set after its prefix, and always prints the prefix's length.
    pub is_cidr: bool,
}

impl From<IpAddr> for Network {
    fn from(address: IpAddr) -> Network {
        Network { address, prefix_bits: if address.is_ipv4() { 32 } else { 128 }, is_cidr: false }
    }
}

impl Network {
    pub(crate) fn parse(ty: Type, text: &str) -> Result<Network> {
        let is_cidr = ty == Type::Cidr;
        let network = Network::read(text, is_cidr).ok_or_else(|| ty.invalid_input(text))?;
        if is_cidr && network != network.masked() {
            let message = format!("invalid cidr value: \"{text}\"");
            return Err(Error::new(SqlState::INVALID_TEXT_REPRESENTATION, message)
                .detail("Value has bits set to right of mask."));
        }
        Ok(network)
    }

    fn read(text: &str, is_cidr: bool) -> Option<Network> {
        let number = |digits: &str| {
            digits.bytes().all(|it| it.is_ascii_digit()).then(|| digits.parse::<u8>().ok())?
        };
        let (address, prefix) = match text.split_once('/') {
            Some((address, prefix)) => (address, Some(number(prefix)?)),
            None => (text, None),
        };
        let (address, default_bits) = if address.contains(':') {
            (IpAddr::V6(address.parse().ok()?), 128)
        } else {
            // The octets that the prefix does not cover may be left out, as in `10/8`.
            let given: Vec<u8> = address.split('.').map(number).collect::<Option<_>>()?;
            let mut octets = [0; 4];
            octets.get_mut(..given.len())?.copy_from_slice(&given);
            let given_bits = given.len() as u8 * 8;
            if !is_cidr && prefix.unwrap_or(32) / 8 > given_bits / 8 {
                return None;
            }
            let class_bits = match octets[0] {
                ..128 => 8,
                128..192 => 16,
                192..224 => 24,
                224..240 => 8,
                240.. => 32,
            };
            (IpAddr::from(octets), given_bits.max(class_bits))
        };
        let network = Network { address, prefix_bits: prefix.unwrap_or(default_bits), is_cidr };
        (network.prefix_bits <= network.width()).then_some(network)
    }

    /// The number of bits in an address of this family.
    pub fn width(self) -> u8 {
        Network::from(self.address).prefix_bits
    }

    /// The address, in the highest bits of the result.
    fn bits(self) -> u128 {
        match self.address {
            IpAddr::V4(address) => u128::from(address.to_bits()) << 96,
            IpAddr::V6(address) => address.to_bits(),
        }
    }

    fn with_bits(self, bits: u128) -> Network {
        let address = match self.address {
            IpAddr::V4(_) => Ipv4Addr::from_bits((bits >> 96) as u32).into(),
            IpAddr::V6(_) => Ipv6Addr::from_bits(bits).into(),
        };
        Network { address, ..self }
    }

    fn mask(self) -> u128 {
        !u128::MAX.unbounded_shr(self.prefix_bits.into())
    }

    /// This with every bit after the prefix cleared.
    pub fn masked(self) -> Network {
        self.with_bits(self.bits() & self.mask())
    }

    pub fn broadcast(self) -> Network {
        Network { is_cidr: false, ..self.with_bits(self.bits() | !self.mask()) }
    }

    pub fn netmask(self) -> Network {
        self.with_bits(self.mask()).address.into()
    }

    pub fn hostmask(self) -> Network {
        self.with_bits(!self.mask()).address.into()
    }

    /// Whether `other` is this network or lies within it.
    pub fn contains(self, other: Network) -> bool {
        self.width() == other.width()
            && self.prefix_bits <= other.prefix_bits
            && (self.bits() ^ other.bits()) & self.mask() == 0
    }

    /// Networks sort by family, then by network address, then by prefix, and last by host.
    pub fn compare(self, other: Network) -> Ordering {
        self.sort_key().cmp(&other.sort_key())
    }

    fn sort_key(self) -> (u8, u128, u8, u128) {
        (self.width(), self.bits() & self.mask(), self.prefix_bits, self.bits())
    }

    pub(crate) fn write_key(self, out: &mut Vec<u8>) {
        let (width, network, prefix_bits, host) = self.sort_key();
        let bytes = usize::from(width / 8);
        out.push(width);
        out.extend(&network.to_be_bytes()[..bytes]);
        out.push(prefix_bits);
        out.extend(&host.to_be_bytes()[..bytes]);
    }

    /// Appends the binary form, which is also the stored one.
    pub(crate) fn write_binary(self, out: &mut Vec<u8>) {
        let family = if self.address.is_ipv4() { FAMILY_V4 } else { FAMILY_V6 };
        let bytes = self.width() / 8;
        out.extend([family, self.prefix_bits, self.is_cidr.into(), bytes]);
        out.extend(&self.bits().to_be_bytes()[..bytes.into()]);
    }

    pub(crate) fn from_binary(ty: Type, bytes: &[u8]) -> Option<Network> {
        let (address, prefix_bits) = match bytes {
            [FAMILY_V4, prefix, _, 4, rest @ ..] => {
                (<[u8; 4]>::try_from(rest).ok()?.into(), prefix)
            }
            [FAMILY_V6, prefix, _, 16, rest @ ..] => {
                (<[u8; 16]>::try_from(rest).ok()?.into(), prefix)
            }
            _ => return None,
        };
        let network = Network { address, prefix_bits: *prefix_bits, is_cidr: ty == Type::Cidr };
        let is_valid = network.prefix_bits <= network.width()
            && (!network.is_cidr || network == network.masked());
        is_valid.then_some(network)
    }

    /// The text with the prefix's length, even where the type's own text form leaves that out.
    pub fn with_prefix(self) -> String {
        Network { is_cidr: true, ..self }.to_string()
    }
}

impl fmt::Display for Network {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.address {
            // PostgreSQL prints an address whose first 96 bits are zero with a dotted quad.
            IpAddr::V6(address) if (1 << 16..1 << 32).contains(&address.to_bits()) => {
                write!(f, "::{}", Ipv4Addr::from_bits(address.to_bits() as u32))?;
            }
            address => write!(f, "{address}")?,
        }
        if self.is_cidr || self.prefix_bits < self.width() {
            write!(f, "/{}", self.prefix_bits)?;
        }
        Ok(())
    }
}
