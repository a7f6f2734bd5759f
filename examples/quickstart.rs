use picache::{Action, Engine, Key, Miss, Scope};

fn main() -> Result<(), picache::Error> {
    // Your VM's slow lookup, which runs only on a miss. This one finds a field from the class.
    let resolver = |miss: &mut Miss| Action::field64(8 * miss.key() as i32);
    let family = Engine::new()?.family(Key::arg(0).load64(0), resolver).build()?;
    let site = family.site(42); // One `object.x` in a program, where 42 is your number for `x`.
    for class in [1, 2].repeat(500) {
        site.lookup(class);
    }
    println!("{}: {} misses in 1000 calls", site.profile().state, site.profile().misses);
    family.invalidate(Scope::key(2))?; // Class 2 has changed.
    println!("{}: class 1 still gets {:?}", site.profile().state, site.lookup(1));
    Ok(())
}
