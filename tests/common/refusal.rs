//! The check that a call is refused as bad input, in words that name the cause.

use ascend_sfa::Result;

#[track_caller]
pub fn assert_refused<T>(result: Result<T>, words: &[&str]) {
    let error = result.err().unwrap_or_else(|| panic!("must be refused with {words:?}"));
    let text = error.to_string();
    assert!(error.is_bad_input() && words.iter().all(|word| text.contains(word)), "{text}\nlacks {words:?}");
}
