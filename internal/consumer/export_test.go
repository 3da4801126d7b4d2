package consumer

// TimeSlice is for the tests outside the package.
const TimeSlice = timeSlice
