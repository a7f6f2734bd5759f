use picache::{Action, Engine, Key, Miss, Scope};

fn main() -> Result<(), picache::Error> {
    // Your VM's slow lookup. Here class 1 keeps the field at offset 8, and class 2 at offset 16.
    let slow_lookup = |miss: &mut Miss| Action::field64(8 * miss.key() as i32);
    let class_word = Key::arg(0).load64(0); // For machine code: an object starts with its class.
    let family = Engine::new()?.family(class_word, slow_lookup).build()?;
    let site = family.site(42); // The cache of one `object.x`, where 42 is your number for `x`.
    for class in [1, 2].repeat(500) {
        site.lookup(class);
    }
    println!("{}: {} misses in 1000 calls", site.profile().state, site.profile().misses);
    family.invalidate(Scope::key(2))?; // Class 2 has changed.
    println!("{}: class 1 still gets {:?}", site.profile().state, site.lookup(1));
    Ok(())
}
