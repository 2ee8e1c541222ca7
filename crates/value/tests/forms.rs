//! Compares text forms with PostgreSQL 18's answers, and tests properties of all the forms on
//! seeded random values.

use fastrand::Rng;
use wakeline_types::{Lsn, Timestamp};
use wakeline_value::array::{Array, Dimension, Shape};
use wakeline_value::calendar::DAY_MICROS;
use wakeline_value::{Interval, Numeric, Style, Type, Value, key, quote_identifier, row};

/// What `text::type` prints, or its SQLSTATE.
fn reprint(ty: Type, text: &str, style: &Style) -> String {
    Value::parse(ty, text, style).map_or_else(|error| error.code.to_string(), |v| v.to_text(style))
}

#[test]
fn text_is_read_and_written_as_postgresql_does() {
    let cases = [
        (Type::Bool, " YE ", "t"),
        (Type::Bool, "o", "22P02"),
        (Type::Int2, "-32768", "-32768"),
        (Type::Int2, "32768", "22003"),
        (Type::Int4, " 0x_fF ", "255"),
        (Type::Int4, "1__0", "22P02"),
        (Type::Int8, "-9223372036854775808", "-9223372036854775808"),
        (Type::Numeric, "-.50", "-0.50"),
        (Type::Numeric, "1.5e3", "1500"),
        (Type::Numeric, "0e-3", "0.000"),
        (Type::Numeric, "1e999999999", "22003"),
        (Type::Numeric, "-inf", "-Infinity"),
        (Type::Float8, "1e15", "1e+15"),
        (Type::Float8, "0.00001", "1e-05"),
        (Type::Float8, "1e999", "22003"),
        (Type::Bytea, r"a\\\001", r"\x615c01"),
        (Type::Bytea, r"\x1", "22023"),
        (Type::Timestamptz, "2024-02-29T23:59:59.9999995+05:30", "2024-02-29 18:30:00+00"),
        (Type::Timestamptz, "2023-02-29", "22008"),
        (Type::Timestamptz, "4714-11-24 00:00:00 BC", "4714-11-24 00:00:00+00 BC"),
        (Type::Timestamptz, "294276-12-31 23:59:59.5", "294276-12-31 23:59:59.5+00"),
        (Type::Timestamptz, "294277-01-01", "22008"),
        (Type::Timestamptz, "2024-07-01 12:00 Europe/Paris", "2024-07-01 10:00:00+00"),
        (Type::Interval, "1.5 months -2 hours", "1 mon 15 days -02:00:00"),
        (Type::Interval, "1 year -1 day 1:02:03.40", "1 year -1 days +01:02:03.4"),
        (Type::Interval, "90s ago", "-00:01:30"),
        (Type::Interval, "1 fortnight", "22007"),
    ];
    for (ty, text, expected) in cases {
        assert_eq!(reprint(ty, text, &Style::default()), expected, "{text}");
    }
}

#[test]
fn local_times_follow_the_zone_through_its_changes() {
    let cases = [
        ("America/New_York", "2024-03-10 02:30", "2024-03-10 03:30:00-04"),
        ("America/New_York", "2024-11-03 01:30", "2024-11-03 01:30:00-05"),
        ("America/New_York", "1800-01-01", "1800-01-01 00:00:00-04:56:02"),
        ("America/New_York", "20000-07-01", "20000-07-01 00:00:00-04"),
        ("5.5", "2024-01-01 00:00Z", "2024-01-01 05:30:00+05:30"),
        ("+03:00", "2024-01-01 00:00Z", "2023-12-31 21:00:00-03"),
        ("<+05>-05", "2024-01-01 00:00Z", "2024-01-01 05:00:00+05"),
    ];
    for (zone, text, expected) in cases {
        assert_eq!(reprint(Type::Timestamptz, text, &Style::new(zone).unwrap()), expected);
    }
    assert!(Style::new("Mars/Olympus").is_err());
}

#[test]
fn quotients_show_as_many_decimals_as_in_postgresql() {
    let number = |text: &str| text.parse::<Numeric>().unwrap();
    let cases = [
        ("1", "3", "0.33333333333333333333"),
        ("10", "4", "2.5000000000000000"),
        ("-2", "3.0", "-0.66666666666666666667"),
        ("123456789", "0.007", "17636684142.85714286"),
        ("0", "5", "0.00000000000000000000"),
    ];
    for (a, b, expected) in cases {
        assert_eq!(number(a).divide(&number(b)).unwrap().to_string(), expected);
    }
}

#[test]
fn names_are_quoted_only_when_they_must_be() {
    let quoted = ["id", "_a1", "user", "xmltable", "Id", "1a", "a\"b", ""].map(quote_identifier);
    assert_eq!(quoted.join(" "), r#"id _a1 "user" "xmltable" "Id" "1a" "a""b" """#);
}

/// A small random shape, which is usually a plain list.
fn arbitrary_shape(rng: &mut Rng) -> Shape {
    let count = [1, 1, 1, 2, 3, 6][rng.usize(..6)];
    let dimension = |_| {
        let lower = [1, 1, 1, 0, -3, 2][rng.usize(..6)];
        Dimension::new(lower, if count == 1 { rng.usize(0..4) } else { rng.usize(1..3) }).unwrap()
    };
    Shape::new(&(0..count).map(dimension).collect::<Vec<_>>()).unwrap()
}

/// A random value. Values cluster near zero, so that equal and neighbouring values are common.
fn arbitrary(ty: Type, rng: &mut Rng) -> Value {
    let integer = rng.i64(..) >> rng.u32(0..64);
    let bytes: Vec<u8> = (0..rng.usize(0..4)).map(|_| rng.u8(0..4) * rng.u8(1..40)).collect();
    let (low, high) = ty.integer_range().into_inner();
    match ty {
        Type::Bool => rng.bool().into(),
        Type::Int2 | Type::Int4 | Type::Int8 | Type::Oid => integer.clamp(low, high).into(),
        Type::Numeric if rng.u8(..20) == 0 => {
            Value::Numeric(["NaN", "inf", "-inf", "1e200"][rng.usize(..4)].parse().unwrap())
        }
        Type::Numeric => Numeric::scaled(i128::from(integer) * 10, rng.u8(..4)).into(),
        Type::Float8 => (integer as f64 * 10f64.powi(rng.i32(-20..20))).into(),
        Type::Text | Type::Name => String::from_utf8(bytes).unwrap().replace('\0', "\u{1}").into(),
        Type::Bytea => bytes.into(),
        Type::Timestamptz => Timestamp(integer.max(-200_000_000_000_000_000) / 2).into(),
        Type::Interval => {
            Interval { months: rng.i32(-14..14), days: rng.i32(-2..2), micros: integer / 4 }.into()
        }
        Type::PgLsn => Lsn(integer as u64).into(),
        Type::Float4 => Value::Float4(integer as f32 * 10f32.powi(rng.i32(-12..12))),
        Type::Varchar => arbitrary(Type::Text, rng),
        Type::Bpchar => Value::Padded(["", " ", "a", "a ", "a\n", "null"][rng.usize(..6)].into()),
        Type::Char => Value::from_char_byte(rng.u8(..)),
        Type::Uuid => Value::Uuid(i128::from(integer).to_be_bytes()),
        Type::Date => Value::Date(Timestamp(integer % 2_000_000 * DAY_MICROS)),
        Type::Time => Value::Time(integer.rem_euclid(DAY_MICROS)),
        Type::Timestamp => Value::Timestamp(Timestamp(integer / 64)),
        Type::Json | Type::Jsonb => {
            let texts = ["null", "[]", "[1]", "[1.0]", "-2", "true", r#""\n""#, r#"{"a":[{}]}"#];
            Value::parse(ty, texts[rng.usize(..texts.len())], &Style::default()).unwrap()
        }
        Type::Inet | Type::Cidr => {
            let texts =
                ["10.0.0.0/8", "10.0.0.0/9", "9.1.2.3", "0.0.0.0/0", "::1", "2001:db8::/32"];
            Value::parse(ty, texts[rng.usize(..texts.len())], &Style::default()).unwrap()
        }
        _ => {
            let element = ty.element().expect("each storable type has a generator");
            let shape = arbitrary_shape(rng);
            let item = |_| (rng.u8(..5) > 0).then(|| arbitrary(element, rng)).into();
            Array::new(shape, (0..shape.element_count()).map(item).map(Ok)).unwrap().into()
        }
    }
}

#[test]
fn every_storable_type_survives_each_form_and_keys_keep_its_order() {
    let mut rng = Rng::with_seed(1);
    let style = Style::new("Asia/Kolkata").unwrap();
    for ty in Type::ALL.iter().copied().filter(|ty| ty.is_storable()) {
        for _ in 0..1000 {
            let values = [arbitrary(ty, &mut rng), Value::Null, arbitrary(ty, &mut rng)];
            let [a, _, b] = &values;
            assert_eq!(&Value::parse(ty, &a.to_text(&style), &style).unwrap(), a);

            let mut binary = Vec::new();
            a.write_binary(ty, &mut binary);
            assert_eq!(&Value::parse_binary(ty, &binary).unwrap(), a);

            let mut stored = Vec::new();
            row::encode(values.iter(), &mut stored);
            for (field, value) in row::Fields::new(&stored).unwrap().zip(&values) {
                let Some(bytes) = field.unwrap() else { continue };
                assert_eq!(&row::decode_field(ty, bytes).unwrap(), value);
                let mut text = Vec::new();
                row::write_field_text(ty, bytes, &style, &mut text).unwrap();
                assert_eq!(text, value.to_text(&style).as_bytes());
                let mut binary = Vec::new();
                row::write_field_binary(ty, bytes, &mut binary).unwrap();
                assert_eq!(&Value::parse_binary(ty, &binary).unwrap(), value);
            }

            let (mut key_a, mut key_b) = (Vec::new(), Vec::new());
            key::encode(ty, a, &mut key_a);
            key::encode(ty, b, &mut key_b);
            assert_eq!(key_a == key_b, a.compare(b).is_eq(), "{a:?} and {b:?}");
            if key::keeps_order(ty) {
                assert_eq!(key_a.cmp(&key_b), a.compare(b), "{a:?} and {b:?}");
            }
            assert!(key_a == key_b || !key_a.starts_with(&key_b), "{a:?} and {b:?}");
        }
    }
}

#[test]
fn arrays_are_stored_in_the_documented_forms() {
    let forms = |text| {
        let array = Value::parse(Type::BoolArray, text, &Style::default()).unwrap();
        let mut field = Vec::new();
        let mut key = Vec::new();
        row::encode_field(&array, &mut field);
        key::encode(Type::BoolArray, &array, &mut key);
        (field, key)
    };
    assert_eq!(forms("{}"), (vec![0], vec![0]));
    assert_eq!(forms("{t,NULL}"), (vec![2, 2, 1, 0], vec![1, 1, 2, 0]));
    let (field, key) = forms("[0:1]={t,NULL}");
    assert_eq!(field, [0xff, 0xff, 0xff, 0xff, 0x0f, 1, 0, 2, 2, 2, 1, 0]);
    assert_eq!(key, [1, 1, 2, 3, 1, 0x80, 0, 0, 0, 0x80, 0, 0, 1]);
}

#[test]
fn a_binary_array_with_impossible_dimensions_is_refused() {
    let read = |words: &[i32]| {
        let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
        let array = Value::parse_binary(Type::Int4Array, &bytes);
        array.map_or_else(|error| error.code.to_string(), |it| it.to_text(&Style::default()))
    };
    assert_eq!(read(&[2, 1, 23, 1, 0, 2, 5, 4, 7, -1]), "[0:0][5:6]={{7,NULL}}");
    assert_eq!(read(&[2, 0, 23, 3, 1, 0, 1]), "{}");
    assert_eq!(read(&[-1, 0, 23]), "22P03");
    assert_eq!(read(&[7, 0, 23]), "54000");
    assert_eq!(read(&[1, 2, 23, 1, 1, 4, 7]), "22P03");
    assert_eq!(read(&[1, 0, 23, -1, 1]), "54000");
    assert_eq!(read(&[2, 0, 23, 1 << 20, 1, 1 << 20, 1]), "54000");
    assert_eq!(read(&[1, 0, 23, 1, i32::MAX, 4, 7]), "54000");
    assert_eq!(read(&[1, 0, 23, 1, 1, -2]), "22P03");
    assert_eq!(read(&[1, 0, 23, 1, 1, 8, 7]), "22P03");
}

#[test]
fn noise_is_refused_without_a_panic() {
    let mut rng = Rng::with_seed(2);
    let pieces: Vec<_> =
        "0|1|12|2024|99999999999|-|+|.|:|e|_| |day|y|é|\\|x|T|bc|2024-01-01|{|}|,|[|]="
            .split('|')
            .collect();
    for _ in 0..5000 {
        let text: String = (0..rng.usize(..8)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
        let bytes: Vec<u8> = (0..rng.usize(..12)).map(|_| rng.u8(..) >> rng.u8(..8)).collect();
        let _ = row::Fields::new(&bytes).map(Iterator::count);
        for ty in Type::ALL {
            reprint(*ty, &text, &Style::default());
            let _ = Value::parse_binary(*ty, &bytes);
            let _ = row::write_field_text(*ty, &bytes, &Style::default(), &mut Vec::new());
            let _ = row::write_field_binary(*ty, &bytes, &mut Vec::new());
        }
    }
}

/// Each text has one field at its minimum, whose absolute value does not fit the field's type.
#[test]
fn an_interval_with_the_least_of_a_field_is_read_back() {
    let texts = [
        "-2147483648 days +2562047787:58:39.782272",
        "-178956970 years -8 mons",
        "-2562047788:00:54.775808",
    ];
    for text in texts {
        assert_eq!(reprint(Type::Interval, text, &Style::default()), text);
    }
}
