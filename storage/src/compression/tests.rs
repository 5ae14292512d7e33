use std::sync::Arc;

use super::*;

/// A key's row with a small JSON document.
pub fn document(number: u64) -> Vec<u8> {
    let mut rng = fastrand::Rng::with_seed(number);
    let plan = rng.choice(["free", "standard", "premium"]).unwrap();
    let visits = rng.u32(..5000);
    let json = format!(
        r#"{{"id":{number},"plan":"{plan}","visits":{visits},"preferences":{{"theme":"dark","language":"en","newsletter":{}}}}}"#,
        rng.bool()
    );
    [&[0], json.as_bytes()].concat()
}

fn noise(number: u64) -> Vec<u8> {
    let mut row = vec![0; 100];
    fastrand::Rng::with_seed(number).fill(&mut row[1..]);
    row
}

fn train(trainer: &mut Trainer, dictionaries: &Dictionaries, row: fn(u64) -> Vec<u8>) -> bool {
    (0..).find(|number| trainer.observe(Table::Keys, &row(*number)));
    let Some(dictionary) = trainer.train(dictionaries, |_| {}) else { return false };
    dictionaries.add(dictionaries.next_number().unwrap(), &dictionary);
    true
}

/// Dictionaries with one that suits [`document`].
pub fn trained() -> Arc<Dictionaries> {
    let dictionaries = Arc::<Dictionaries>::default();
    assert!(train(&mut Trainer::default(), &dictionaries, document));
    dictionaries
}

#[test]
fn rows_shrink_and_come_back_whole_after_a_newer_dictionary() {
    let dictionaries = trained();
    let mut compressor = Compressor::new(dictionaries.clone());
    let row = document(1 << 40);
    let stored = compressor.stored_form(Table::Keys, &row).to_vec();
    assert!(stored.len() < row.len() / 2, "{} of {}", stored.len(), row.len());
    assert_eq!(compressor.stored_form(Table::Elements, &row), row);

    let other = |number| format!("\0<order><number>{number}</number><state>shipped</state>").into();
    assert!(train(&mut Trainer::default(), &dictionaries, other));
    let newer = compressor.stored_form(Table::Keys, &other(7)).to_vec();
    assert_eq!([stored[0], newer[0]], [COMPRESSED, COMPRESSED + 1]);
    assert_eq!(*dictionaries.plain(Table::Keys, &stored).unwrap(), row);
    assert_eq!(*dictionaries.plain(Table::Keys, &newer).unwrap(), other(7));
}

#[test]
fn a_dictionary_is_kept_only_if_it_gains() {
    assert!(!train(&mut Trainer::default(), &Dictionaries::default(), noise));
    assert!(!train(&mut Trainer::default(), &trained(), document));
}

#[test]
fn compressing_resumes_after_rows_that_did_not_shrink() {
    let mut compressor = Compressor::new(trained());
    for row in (0..1000).map(noise) {
        assert_eq!(compressor.stored_form(Table::Keys, &row), row);
    }
    let mut shrinks = |row: &Vec<u8>| compressor.stored_form(Table::Keys, row).len() < row.len();
    let shrunk = (0..1000).map(document).filter(&mut shrinks).count();
    assert!((950..1000).contains(&shrunk), "{shrunk}");
}

#[test]
fn a_damaged_row_is_an_error() {
    let dictionaries = trained();
    let row = document(1);
    let mut stored = Compressor::new(dictionaries.clone()).stored_form(Table::Keys, &row).to_vec();
    assert!(dictionaries.plain(Table::Keys, &stored[..stored.len() - 1]).is_err());
    stored[0] += 1;
    let failure = dictionaries.plain(Table::Keys, &stored).unwrap_err();
    assert!(failure.to_string().ends_with("the dictionary is missing"), "{failure}");
}
