// Command emptygo does nothing. A benchmark runs it to measure the start of Go's runtime in a guest.
package main

func main() {}
