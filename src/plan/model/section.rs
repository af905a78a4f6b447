//! One JSON object of a `config.json`, whose values stay unread until they are wanted.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde::de::value::MapDeserializer;
use serde_json::Number;
use serde_json::value::RawValue;

use crate::error::{Error, Result, ensure};

pub(super) struct Section<'a> {
    /// The keys that lead here, each followed by a dot.
    prefix: String,
    /// A key that is given twice has its last value, as in Python.
    pub entries: BTreeMap<String, &'a RawValue>,
}

impl<'a> Section<'a> {
    pub fn root(text: &'a str) -> Result<Self> {
        let entries = serde_json::from_str(text)
            .map_err(|error| Error::invalid("config.json", format_args!("is not a JSON object: {error}")))?;
        Ok(Self { prefix: String::new(), entries })
    }

    /// The object under `key`, unless that is absent or null.
    pub fn child(&self, key: &str) -> Result<Option<Self>> {
        let value = self.entries.get(key).map(|value| value.get());
        let Some(text) = value.filter(|&text| text != "null") else { return Ok(None) };
        let entries =
            serde_json::from_str(text).map_err(|_| Error::invalid(self.path(key), "must be an object"))?;
        Ok(Some(Self { prefix: self.path(key) + ".", entries }))
    }

    /// What messages call a key.
    pub fn path(&self, key: &str) -> String {
        format!("{}{key}", self.prefix)
    }

    /// The `value` of `key` as a whole number. `5.0` is one too.
    pub fn whole_number(&self, key: &str, value: &Option<Number>) -> Result<Option<usize>> {
        let Some(number) = value.as_ref().and_then(Number::as_f64) else { return Ok(None) };
        let is_whole = number >= 0.0 && number.fract() == 0.0;
        ensure!(is_whole, self.path(key), "must be a whole number, got {number}");
        Ok(Some(number as usize))
    }

    /// The same, within `range`.
    pub fn size(
        &self,
        key: &str,
        value: &Option<Number>,
        range: RangeInclusive<usize>,
    ) -> Result<Option<usize>> {
        let Some(size) = self.whole_number(key, value)? else { return Ok(None) };
        ensure!(
            range.contains(&size),
            self.path(key),
            "must be from {} to {}, got {size}",
            range.start(),
            range.end()
        );
        Ok(Some(size))
    }

    /// Reads the keys that `T` has, and skips the others.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        let entries = self.entries.iter().map(|(key, &value)| (key.as_str(), value));
        serde_path_to_error::deserialize(MapDeserializer::<_, serde_json::Error>::new(entries)).map_err(
            |error| {
                // serde_json appends a position, which counts from the value's start.
                let message = error.inner().to_string();
                let reason = message.rsplit_once(" at line ").map_or(&*message, |(reason, _)| reason);
                Error::invalid(self.path(&error.path().to_string()), reason)
            },
        )
    }
}

/// Python writes `Infinity` and `NaN`, which JSON lacks. Each becomes a number that can be skipped but not read.
pub(super) fn replace_non_finite(text: &str) -> String {
    let mut json = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        if let Some(after) = rest.strip_prefix("Infinity").or(rest.strip_prefix("NaN")) {
            json.push_str("1e999");
            rest = after;
            continue;
        }
        let kept = if first == '"' { string_len(rest).unwrap_or(rest.len()) } else { first.len_utf8() };
        json.push_str(&rest[..kept]);
        rest = &rest[kept..];
    }
    json
}

/// The length of the JSON string that starts `text`, with its quotes.
fn string_len(text: &str) -> Option<usize> {
    let string = <&RawValue>::deserialize(&mut serde_json::Deserializer::from_str(text));
    string.ok().map(|string| string.get().len())
}
