//! The one reader of text and JSON input, as editors and shells save it.

use std::collections::{HashMap, HashSet};
use std::fmt;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use serde::de::{
    self, Deserialize, DeserializeOwned, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor,
};
use serde_json::value::RawValue;

use crate::error::{Error, Result, ensure};

/// The largest text input. A 16M-token request in 4-token blocks takes about 35 MB.
const MAX_TEXT_BYTES: u64 = 256 << 20;
/// The most JSON objects in one input.
const MAX_OBJECTS: usize = 1 << 20;

/// What messages call an input.
pub(super) fn origin(path: &Path) -> String {
    if path == "-" { "standard input".to_owned() } else { path.display().to_string() }
}

/// The text of a file, or of standard input for `-`.
pub(super) fn read_text(path: &Path) -> Result<String> {
    let origin = origin(path);
    let unreadable = |error| Error::invalid(&origin, format_args!("cannot be read: {error}"));
    let source: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(File::open(path).map_err(unreadable)?) };
    let mut bytes = Vec::new();
    source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    ensure!(
        bytes.len() as u64 <= MAX_TEXT_BYTES,
        origin,
        "is over the limit of {} MiB",
        MAX_TEXT_BYTES >> 20
    );
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    ensure!(
        !malformed && !text.contains('\0'),
        origin,
        "is not UTF-8 text, nor UTF-16 with a byte-order mark"
    );
    // Files joined with `cat` keep a mark at the start of each part.
    Ok(text.replace("\n\u{feff}", "\n"))
}

/// One JSON object of an input.
pub(super) struct Object {
    origin: String,
    line: usize,
    text: String,
}

/// The objects of a file: one, one a line, or an array of them, however they are indented. Never empty.
pub(super) fn read_objects(path: &Path) -> Result<Vec<Object>> {
    let origin = origin(path);
    let text = read_text(path)?;
    let malformed = |error| syntax_error(&origin, &text, &error);
    let mut objects = Vec::new();
    let mut line = 1;
    let mut counted = 0;
    for value in serde_json::Deserializer::from_str(&text).into_iter::<&RawValue>() {
        let value = value.map_err(malformed)?;
        let is_array = value.get().starts_with('[');
        let items =
            if is_array { serde_json::from_str(value.get()).map_err(malformed)? } else { vec![value] };
        for item in items.into_iter().map(RawValue::get) {
            let start = item.as_ptr().addr() - text.as_ptr().addr();
            line += text[counted..start].matches('\n').count();
            counted = start;
            ensure!(item.starts_with('{'), format!("{origin}, line {line}"), "expected a JSON object");
            ensure!(objects.len() < MAX_OBJECTS, origin, "holds more than {MAX_OBJECTS} objects");
            let object = Object { origin: origin.clone(), line, text: item.to_owned() };
            object.parse::<UniqueKeys>()?;
            objects.push(object);
        }
    }
    ensure!(!objects.is_empty(), origin, "is empty; expected a JSON object");
    Ok(objects)
}

/// Quotes the text at the fault, since a column is hard to find in a long line.
fn syntax_error(origin: &str, text: &str, error: &serde_json::Error) -> Error {
    let line = text.lines().nth(error.line().saturating_sub(1)).unwrap_or_default();
    let near = line[line.floor_char_boundary(error.column().saturating_sub(20))..].chars().take(36);
    let near: String = near.filter(|letter| !letter.is_control()).collect();
    Error::invalid(origin, format_args!("is not valid JSON: {error}, near `{}`", near.trim()))
}

/// The only object of a file.
pub(super) fn read_object(path: &Path) -> Result<Object> {
    let mut objects = read_objects(path)?;
    ensure!(objects.len() == 1, origin(path), "expected one JSON object, got {}", objects.len());
    Ok(objects.remove(0))
}

impl Object {
    /// Where it starts, for messages.
    pub fn place(&self) -> String {
        format!("{}, line {}", self.origin, self.line)
    }

    pub fn has_key(&self, key: &str) -> bool {
        let keys = serde_json::from_str::<HashMap<String, IgnoredAny>>(&self.text);
        keys.is_ok_and(|keys| keys.contains_key(key))
    }

    /// Reads it as `T`, naming the line and the path of a fault. `T` should `deny_unknown_fields`.
    pub fn parse<T: DeserializeOwned>(&self) -> Result<T> {
        serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(&self.text)).map_err(
            |error| {
                let path = error.path();
                let cause = error.inner();
                let line = self.line + cause.line().saturating_sub(1);
                let path = if path.iter().len() == 0 { String::new() } else { format!(": {path}") };
                // serde_json appends a position, which counts from the object's start.
                let message = cause.to_string();
                let reason = message.rsplit_once(" at line ").map_or(&*message, |(reason, _)| reason);
                Error::invalid(format_args!("{}, line {line}{path}", self.origin), reason)
            },
        )
    }
}

/// A whole number that fits `T`. Takes `5.0` too, as spreadsheets and data frames write it.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Whole<T>(pub T);

impl<'de, T: TryFrom<i128>> Deserialize<'de> for Whole<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let number = serde_json::Number::deserialize(deserializer)?;
        let whole = number.as_i128().or(number.as_f64().filter(|x| x.fract() == 0.0).map(|x| x as i128));
        let Some(whole) = whole else {
            return Err(de::Error::custom(format_args!("must be a whole number, got {number}")));
        };
        let fault = if whole < 0 { "must not be negative" } else { "is too large" };
        T::try_from(whole).map(Self).map_err(|_| de::Error::custom(format_args!("{fault}, got {number}")))
    }
}

/// Any JSON value in which no object repeats a key. A map would keep the last one silently.
struct UniqueKeys;

impl<'de> Deserialize<'de> for UniqueKeys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Self)
    }
}

macro_rules! accept_scalars {
    ($($method:ident($($scalar:ty)?)),+) => {
        $(fn $method<E>(self $(, _: $scalar)?) -> Result<Self, E> {
            Ok(self)
        })+
    };
}

impl<'de> Visitor<'de> for UniqueKeys {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON value")
    }

    accept_scalars!(visit_unit(), visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64));
    accept_scalars!(visit_str(&str));

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        while items.next_element::<Self>()?.is_some() {}
        Ok(self)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self, A::Error> {
        let mut seen = HashSet::new();
        while let Some(key) = entries.next_key::<String>()? {
            if let Some(key) = seen.replace(key) {
                return Err(de::Error::custom(format_args!("the key `{key}` is given twice")));
            }
            entries.next_value::<Self>()?;
        }
        Ok(self)
    }
}
