//! The setting `DateStyle`: how dates are written, and in which order their numbers are read.

use std::fmt;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct DateStyle {
    pub form: DateForm,
    pub order: DateOrder,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DateForm {
    /// `2024-03-25 14:00:00+01`
    #[default]
    Iso,
    /// `03/25/2024 14:00:00 CET`
    Sql,
    /// `Mon Mar 25 14:00:00 2024 CET`
    Postgres,
    /// `25.03.2024 14:00:00 CET`
    German,
}

/// The order of month, day and year in a date such as `01/02/03`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DateOrder {
    #[default]
    Mdy,
    Dmy,
    Ymd,
}

impl DateStyle {
    /// Returns this style after setting `DateStyle` to `text`, which may give a form, an order or
    /// both. The word `default` stands for `reset`. Returns `None` if a word is unknown, or if two
    /// words conflict.
    pub fn changed(self, text: &str, reset: DateStyle) -> Option<DateStyle> {
        let mut unnamed = self;
        let mut forms = Vec::new();
        let mut orders = Vec::new();
        for word in text.split(',').filter(|_| !text.trim().is_empty()) {
            match word.trim().trim_matches('"').to_ascii_lowercase().as_str() {
                "iso" => forms.push(DateForm::Iso),
                "sql" => forms.push(DateForm::Sql),
                word if word.starts_with("postgres") => forms.push(DateForm::Postgres),
                "german" => {
                    forms.push(DateForm::German);
                    unnamed.order = DateOrder::Dmy;
                }
                "ymd" => orders.push(DateOrder::Ymd),
                word if word == "dmy" || word.starts_with("euro") => orders.push(DateOrder::Dmy),
                word if word == "mdy" || word == "us" || word.starts_with("noneuro") => {
                    orders.push(DateOrder::Mdy);
                }
                "default" => unnamed = reset,
                _ => return None,
            }
        }
        Some(DateStyle {
            form: unanimous(&forms, unnamed.form)?,
            order: unanimous(&orders, unnamed.order)?,
        })
    }
}

fn unanimous<T: Copy + PartialEq>(named: &[T], otherwise: T) -> Option<T> {
    let choice = named.first().copied().unwrap_or(otherwise);
    named.iter().all(|each| *each == choice).then_some(choice)
}

/// Formats the style as `SHOW` does, such as `ISO, MDY`.
impl fmt::Display for DateStyle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let form = match self.form {
            DateForm::Iso => "ISO",
            DateForm::Sql => "SQL",
            DateForm::Postgres => "Postgres",
            DateForm::German => "German",
        };
        let order = match self.order {
            DateOrder::Mdy => "MDY",
            DateOrder::Dmy => "DMY",
            DateOrder::Ymd => "YMD",
        };
        write!(f, "{form}, {order}")
    }
}
