#!/usr/bin/env node
// Runs a program for wasm32-unknown-unknown, which imports nothing. A panic is a trap, and so throws.
import { readFileSync } from "node:fs";

const { instance } = await WebAssembly.instantiate(readFileSync(process.argv[2]));
const main = /** @type {(argc: number, argv: number) => number} */ (instance.exports.main);
process.exitCode = main(0, 0);
console.log(`main returned ${process.exitCode}`);
