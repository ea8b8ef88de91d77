//! The command line of the examples that can be scaled: `[ADDRESS] [--COUNT N]...`.

use std::error::Error;

/// The address to listen on, and each of `counts` with its default replaced by its flag's value.
pub fn parse<const N: usize>(
    example: &str,
    mut counts: [(&str, usize); N],
) -> Result<(String, [usize; N]), Box<dyn Error>> {
    let mut address = format!("shm://{example}-{}", std::process::id());
    let mut words = std::env::args().skip(1);
    while let Some(word) = words.next() {
        match counts.iter_mut().find(|(flag, _)| *flag == word) {
            Some((flag, count)) => {
                let value = words.next().and_then(|it| it.parse().ok()).filter(|&it| it > 0);
                *count = value.ok_or(format!("{flag} needs a positive number"))?;
            }
            None if word.starts_with('-') => return Err(format!("unknown flag {word}").into()),
            None => address = word,
        }
    }
    Ok((address, counts.map(|(_, count)| count)))
}
