namespace cpp example

service Mirror {
  binary reflect(1: binary text)
}
